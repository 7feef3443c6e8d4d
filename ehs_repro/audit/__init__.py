"""A read-only scan of saved hidden states."""
