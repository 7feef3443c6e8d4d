"""The `check` command: tests the user's `vllm serve` arguments on the virtual GPU.

The arguments are scaled down to small cases that trigger the same scheduling conditions.
"""
