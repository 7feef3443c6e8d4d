"""Unit tests, which start no vLLM engine."""
