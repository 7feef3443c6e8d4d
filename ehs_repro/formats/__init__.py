"""Data formats that the parts of ehs-repro exchange, such as jobs, events and audit results.

The two public formats, `cases` and `results`, are in the parent package.
"""
