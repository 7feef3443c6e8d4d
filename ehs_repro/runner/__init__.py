"""Starts worker processes, sends them jobs, enforces time limits and reads their results."""
