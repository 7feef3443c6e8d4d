"""Turns a real `vllm serve` command into small cases that meet the same conditions."""
