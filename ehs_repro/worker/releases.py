"""The names that a patch imports to handle differences between vLLM releases."""

from .compat.releases import UnsupportedError, by_slot

__all__ = ["UnsupportedError", "by_slot"]
