"""Turns a real `vllm serve` command into small cases that reach the same edges."""
