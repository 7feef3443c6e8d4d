"""Processes, time limits and result lines."""
