"""Finds the cache slots that the torch operations inside a cache write actually store to."""

import functools
import sys
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ... import virtual_gpu
from ...virtual_gpu import Role, declare_role, hidden_from_race_checker, only_relays
from ..blame import place

declare_role(__file__, Role.RELAY)


@functools.lru_cache(maxsize=8)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], base: int) -> torch.Tensor:
    """Return the storage offset at which each innermost vector of a view starts."""
    offsets = torch.tensor(base)
    for size, stride in zip(shape[:-1], strides, strict=False):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets


def _vector_offsets(view: torch.Tensor) -> torch.Tensor:
    return _offsets(tuple(view.shape), view.stride(), int(view.storage_offset()))


def on_host(index: torch.Tensor) -> torch.Tensor:
    """Return the index tensor's values as a CPU tensor."""
    return (
        virtual_gpu.host_view(index) if index.is_cuda and virtual_gpu.is_active() else index.cpu()
    )


def _stored_offsets(name: str, args: Any) -> torch.Tensor | None:
    """Return the storage offsets of the vectors that an in-place operation writes.

    Return None for an unrecognised operation, whose writes show only as changed values.
    """
    if name in ("index_put_", "_index_put_impl_") and len(args[1]) < args[0].dim():
        indices = [None if index is None else on_host(index) for index in args[1]]
        return torch.ops.aten.index(_vector_offsets(args[0]), indices)
    if name == "index_copy_" and 0 <= args[1] < args[0].dim() - 1:
        return _vector_offsets(args[0]).index_select(args[1], on_host(args[2]))
    if name in ("copy_", "fill_", "zero_"):
        return _vector_offsets(args[0])
    return None


class WriteTracker(TorchDispatchMode):
    """A torch dispatch mode that counts the rows stored in each slot of the hidden-state cache.

    A slot that one indexed write addresses twice counts twice.
    """

    def __init__(self, cache_by_slot: torch.Tensor) -> None:
        super().__init__()
        self._address = cache_by_slot.untyped_storage().data_ptr()
        self._layers = cache_by_slot.shape[2]
        ordered = _vector_offsets(cache_by_slot).flatten().sort()
        self._starts, self._vectors = ordered.values.numpy(), ordered.indices.numpy()
        self._stored: Counter[int] = Counter()
        self._sources: dict[int, str] = {}

    def take(self) -> tuple[dict[int, int], dict[int, str]]:
        """Return, by cache slot, the number of rows stored in it and the `file:line` that did so.

        They cover the writes since the previous call.
        """
        rows: dict[int, int] = {}
        for vector, count in self._stored.items():
            slot = vector // self._layers
            if count > rows.get(slot, 0):
                rows[slot] = count
        self._stored.clear()
        return rows, {slot: self._sources[slot] for slot in rows}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if (name := op.overloadpacket.__name__).endswith("_") and self._is_cache(args[0]):
            with hidden_from_race_checker():
                offsets = _stored_offsets(name, args)
            if offsets is not None:
                self._count(offsets.numpy().ravel(), sys._getframe())
        return result

    def _is_cache(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() == self._address
        )

    def _count(self, offsets: Any, frame: FrameType) -> None:
        """Count stores to the cache vectors at these storage offsets, and note their source line.

        The line is that of the first caller, from `frame` outwards, that is not a wrapper.
        """
        nearest = self._starts.searchsorted(offsets, "right") - 1
        vectors = self._vectors[nearest[self._starts[nearest] == offsets]]
        self._stored.update(vectors.tolist())
        while only_relays(frame.f_code.co_filename) and frame.f_back:
            frame = frame.f_back
        source = place(frame.f_code.co_filename, frame.f_lineno)
        self._sources |= dict.fromkeys((vectors // self._layers).tolist(), source)
