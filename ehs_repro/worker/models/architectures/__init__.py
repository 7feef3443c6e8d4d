"""Real architectures, shrunk and seeded. vLLM's own code runs them, and Transformers checks it."""
