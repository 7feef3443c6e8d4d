"""Generates engines and workloads, finds what fails, and makes each failure small."""
