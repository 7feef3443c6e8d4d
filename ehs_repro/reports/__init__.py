"""Every report is made from the same results."""
