"""Finds and loads cases, patches, fixes and bug records, both shipped and user-supplied."""
