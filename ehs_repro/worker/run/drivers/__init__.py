"""Sends a case's requests to vLLM, and reads the saved hidden states as a client would."""
