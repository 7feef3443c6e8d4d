"""Builds a vLLM engine and runs a case on it."""
