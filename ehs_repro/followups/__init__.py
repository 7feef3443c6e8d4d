"""Runs a test case together with the extra runs that it needs, each in a new engine.

A case may be rerun without extraction, to see whether the model works at all; with different layer
ids; on two ranks; with a data race's two accesses in reverse order; or with a known bug's fix.
"""
