"""Models whose right output is known."""
