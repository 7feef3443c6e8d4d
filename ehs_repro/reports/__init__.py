"""Formats results for the terminal, as JSON, JUnit XML and Markdown, and as bug reports."""
