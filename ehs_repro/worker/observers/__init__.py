"""Watch vLLM from whichever process they are in. They only emit events."""
