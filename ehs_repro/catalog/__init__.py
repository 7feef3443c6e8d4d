"""Finds cases, patches and the records of bugs."""
