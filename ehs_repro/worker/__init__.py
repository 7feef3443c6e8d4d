"""Runs in the target's interpreter, so it may import only what vLLM itself installs."""
