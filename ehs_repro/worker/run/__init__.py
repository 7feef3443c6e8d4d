"""Builds an engine and runs one case on it."""
