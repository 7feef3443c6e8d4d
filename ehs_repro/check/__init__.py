"""The `check` command: tests the user's `vllm serve` arguments on a GPU emulated on the CPU.

Length, batch and cache limits are scaled down, so that small requests trigger the same events as on
the real server, such as chunked prefill, CUDA graph padding and a full cache.
"""
