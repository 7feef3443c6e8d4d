"""Footprints, which describe the bytes that an operator reads or writes.

The race checker expands a footprint into addresses only when no wait orders two accesses to the
same allocation.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_BY_INDEX = ("index", "_unsafe_index", "index_put_", "_index_put_impl_")
_TOUCH_NOTHING = ("set_", "is_pinned", "record_stream", "resize_", "detach", "_unsafe_view")


@dataclass(frozen=True)
class Strided:
    """The bytes of a strided tensor, or of the part of it that the NumPy index `indices` selects.

    `start` is the address of the first element, and `width` is the element size in bytes.
    """

    start: int
    shape: Sequence[int]
    strides: Sequence[int]
    """The strides in elements, not bytes."""
    width: int
    indices: tuple[Any, ...] = ()

    def addresses(self) -> Any:
        axes = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        steps = (np.broadcast_to(axis * stride, self.shape)[self.indices] for axis, stride in axes)
        return np.ravel(self.start + self.width * sum(steps))

    def bounds(self) -> tuple[int, int]:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.start, self.start + self.width * (last + 1)


@dataclass(frozen=True)
class Scattered:
    """The bytes at arbitrary addresses, such as those that a Triton kernel loads or stores.

    `parts` is a list of arrays of element addresses, and `width` is the element size in bytes.
    """

    parts: list[Any]
    width: int

    def addresses(self) -> Any:
        return np.concatenate([part.ravel() for part in self.parts]).astype(np.int64)

    def bounds(self) -> tuple[int, int]:
        starts = self.addresses()
        return (starts.min(), starts.max() + self.width) if len(starts) else (0, 0)


Footprint = Strided | Scattered
"""The set of elements that one access touches. Each element is `width` bytes long.

`addresses()` returns a NumPy array of the start address of each element. `bounds()` returns the
start and the end of a range of bytes that contains them all, which is quicker to compute.
"""


def overlap(first: Footprint, second: Footprint) -> bool:
    """Return True if the two accesses touch at least one common byte."""
    starts, ends = zip(first.bounds(), second.bounds(), strict=True)
    if max(starts) >= min(ends):
        return False
    first_starts, second_starts = np.sort(first.addresses()), second.addresses()
    if not len(first_starts):
        return False
    nearest = np.searchsorted(first_starts, second_starts + second.width) - 1
    return bool(((nearest >= 0) & (first_starts[nearest] + first.width > second_starts)).any())


def of_tensor(tensor: torch.Tensor, indices: tuple[Any, ...] = ()) -> Strided:
    """Return the footprint (the set of bytes) that `tensor[indices]` occupies."""
    return Strided(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize, indices)


@functools.cache
def _written_by(op: Any) -> frozenset[int | str] | None:
    """Return the positions and names of the arguments that `op` writes.

    Return None if the operator neither reads nor writes the data of its arguments.
    """
    name = op.overloadpacket.__name__
    if op.is_view or name in _TOUCH_NOTHING or name.endswith("_like") or name.startswith("new_"):
        return None
    arguments = enumerate(op._schema.arguments)
    written = ((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write)
    return frozenset(key for pair in written for key in pair)


def _indices(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """Return the NumPy index that an indexing operator applies to its first argument, else ()."""
    name = op.overloadpacket.__name__
    if name in _BY_INDEX:
        return tuple(slice(None) if index is None else index.numpy().copy() for index in args[1])
    if name in ("index_select", "index_copy_"):
        return (*[slice(None)] * (args[1] % max(args[0].dim(), 1)), args[2].numpy().copy())
    return ()


def touched_by(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, Strided, bool]]:
    """Yield (storage, bytes touched, is_written) for each CPU tensor that the operator accesses."""
    if (written := _written_by(op)) is None:
        return
    for key, value in (*enumerate(args), *kwargs.items()):
        for tensor in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(tensor, torch.Tensor) and tensor.numel() and not tensor.is_meta:
                indices = _indices(op, args) if key == 0 and tensor.dim() else ()
                yield tensor.untyped_storage(), of_tensor(tensor, indices), key in written
