"""Models whose right output is known. Each is one object, with its config and its tolerance."""
