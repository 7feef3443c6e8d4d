"""Builds a case's model and its reference, the code that computes the expected outputs.

The reference is kept apart from vLLM and from patches, so that they cannot alter it.
"""
