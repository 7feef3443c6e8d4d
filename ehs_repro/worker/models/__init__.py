"""Test models whose correct output is known.

Each `Model` provides a checkpoint for vLLM to load, the expected tokens and hidden states, and the
tolerance for comparing them.
"""
