"""Applies patches and fixes to a vLLM that is already imported."""
