"""For patches: what they need of the differences between releases."""

from .compat.releases import UnsupportedError, by_slot

__all__ = ["UnsupportedError", "by_slot"]
