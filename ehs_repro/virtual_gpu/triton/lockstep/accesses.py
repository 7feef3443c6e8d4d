"""Bounds-checked loads and stores for Triton programs that run together in one vectorized pass."""

from typing import Any

import numpy as np

from .. import bounds


def _by_program(shape: tuple[int, ...], values: Any) -> Any:
    """Broadcast `values` to `shape`, whose last axis is the Triton program, and flatten by program.

    If two programs store to the same address, the later program's value is then the one that
    remains.
    """
    return (values if values.shape == shape else np.broadcast_to(values, shape)).ravel("F")


class Accesses:
    """Replaces the Triton interpreter's loads and stores while many programs run in one pass.

    It saves what each store overwrites, so that a failed pass can be undone and run again.
    """

    def __init__(self) -> None:
        self._overwritten: list[tuple[Any, Any, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(bounds.raw, name)

    def load(self, addresses: Any, mask: Any, other: Any, dtype: Any) -> Any:
        shape = np.broadcast(addresses, mask, other).shape
        enabled = _by_program(shape, np.asarray(mask, bool))
        used = _by_program(shape, addresses)[enabled]
        bounds.running.check_each("loads", used, dtype.itemsize)
        values = np.empty(shape, other.dtype, "F")
        values[...] = other
        flat = values.ravel("F").view(dtype)
        flat[enabled] = bounds.raw.load(used, np.ones(len(used), bool), flat[: len(used)], dtype)
        return values.view(dtype)

    def store(self, addresses: Any, values: Any, mask: Any) -> None:
        shape = np.broadcast(addresses, mask, values).shape
        enabled = _by_program(shape, np.asarray(mask, bool))
        used, new = (_by_program(shape, each)[enabled] for each in (addresses, values))
        bounds.running.check_each("stores", used, new.itemsize)
        every = np.ones(len(used), bool)
        self._overwritten.append((used, bounds.raw.load(used, every, new, new.dtype), every))
        bounds.raw.store(used, new, every)

    def undo(self) -> None:
        """Restore every value that `store` has overwritten."""
        while self._overwritten:
            bounds.raw.store(*self._overwritten.pop())
