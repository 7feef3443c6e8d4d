"""vLLM's own tests, from its source distribution. None of it enters this repository."""
