"""Generates parts of the docs from cases, records and reports. Run it with scripts/write-docs."""
