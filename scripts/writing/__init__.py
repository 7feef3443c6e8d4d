"""The parts of the docs that are made from records and reports."""
