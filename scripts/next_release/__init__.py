"""Tries the harness on a vLLM that it has not seen."""
