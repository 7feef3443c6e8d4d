"""Applies patches (Python files) and fixes (source edits) to a vLLM that is already imported."""
