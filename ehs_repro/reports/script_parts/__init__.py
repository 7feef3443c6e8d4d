"""Source files that `reports/script.py` joins into a standalone reproduction script.

The harness never imports them. Everything below a file's imports, including docstrings and
comments, appears in the bug report that vLLM's maintainers read.
"""
