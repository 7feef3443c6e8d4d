"""Device memory: host memory under a CUDA tensor's name.

Kept: each allocation has an address and an end, and starts out as poison. A graph's pool
hands a freed block to the next capture. Dropped: the caching allocator's other reuse.
"""

import bisect
import ctypes
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import device

POISON_BYTE = 0x5A
_MOST_FILLED_BYTES = 256 << 20  # A larger block is a new mapping: zeros, and free until touched.
_CPU = torch.device("cpu")
_empty = torch.empty
_storage_at = torch._C._construct_storage_from_data_pointer
_device_tensor = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata


class _Allocation(weakref.ref[Any]):
    """A host storage that a kernel may touch: the device's, or a pinned one."""

    __slots__ = ("end", "start")
    start: int
    end: int


_reachable: dict[int, _Allocation] = {}
"""By where each starts."""


def _forget(allocation: _Allocation) -> None:
    if _reachable.get(allocation.start) is allocation:
        _reachable.pop(allocation.start, None)


def make_reachable(storage: Any) -> _Allocation:
    allocation = _Allocation(storage, _forget)
    allocation.start = start = storage.data_ptr()
    allocation.end = start + storage.nbytes()
    _reachable[start] = allocation
    return allocation


def allocation_at(address: int) -> Any:
    """The reachable storage that holds this address, if any."""
    if allocation := _reachable.get(address):
        return allocation()
    starts, outermost = sorted(_reachable), None
    for start in reversed(starts[: bisect.bisect(starts, address)]):
        if (allocation := _reachable.get(start)) and (storage := allocation()) is not None:
            if address < allocation.end:
                outermost = storage
            if storage.resizable() and storage.data_ptr() == start:
                break  # It owns its memory, so no lower one reaches past it.
    return outermost


def host_storage(tensor: torch.Tensor) -> Any:
    storage = tensor.untyped_storage()
    try:
        return storage.host
    except AttributeError:  # Made from a bare pointer, as by DLPack.
        storage.host = _storage_at(storage.data_ptr(), _CPU, storage.nbytes())
        storage.host.owner = allocation_at(storage.data_ptr())
        return storage.host


@functools.cache
def _blank_tensors(dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    return _empty(0, dtype=dtype, device=_CPU).new


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A device tensor's bytes as a host tensor. It pins the address, not the tensor."""
    dtype = tensor.dtype
    view = _blank_tensors(dtype)().set_(
        host_storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return view.conj() if dtype.is_complex and tensor.is_conj() else view


def device_storage(host: Any) -> Any:
    held = make_reachable(host)
    storage = _storage_at(held.start, device.current(), held.end - held.start)
    storage.host = host
    return storage


def on_device(view: torch.Tensor) -> torch.Tensor:
    """A host tensor's bytes as a device tensor."""
    storage = device_storage(view.untyped_storage())
    return tensor_in(storage, view.storage_offset(), view.shape, view.stride(), view.dtype)


def tensor_in(
    storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    layout = {"size": shape, "stride": strides, "storage_offset": offset, "dtype": dtype}
    return _device_tensor(layout, storage)


def new_block(size: int, dtype: torch.dtype, is_blank: bool) -> Any:
    """Poison is NaN for floats. Whole numbers are far too large to index anything."""
    if size > _MOST_FILLED_BYTES:
        return _empty(size, dtype=torch.uint8, device=_CPU).untyped_storage()
    is_float = dtype.is_floating_point or dtype.is_complex
    poison = 0xFF if is_float else 1 if dtype is torch.bool else POISON_BYTE
    block = torch._C.StorageBase.__new__(torch.UntypedStorage, size)
    ctypes.memset(block.data_ptr(), 0 if is_blank else poison, size)
    return block


def span_bytes(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    last = sum(map(operator.mul, shape, strides)) - sum(strides)
    return (last + 1) * dtype.itemsize if math.prod(shape) else 0


class Pool:
    """The memory of the graphs that share it. What one capture frees, the next may take."""

    def __init__(self) -> None:
        self._free: list[Any] = []
        self._returned: list[Any] = []
        """Apart, because the collector may return a block in the middle of a search."""

    def allocate(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_blank: bool
    ) -> torch.Tensor:
        while self._returned:
            bisect.insort(self._free, self._returned.pop(), key=len)
        size = span_bytes(shape, strides, dtype)
        fitting = bisect.bisect_left(self._free, size, key=len)
        reusable = size and fitting < len(self._free)
        block = self._free.pop(fitting) if reusable else new_block(size, dtype, is_blank)
        tensor = tensor_in(device_storage(block), 0, shape, strides, dtype)
        if size:
            tensor.untyped_storage().lease = _Lease(self._returned, block)
        return tensor


class _Lease:
    """Dies with the last tensor that owns the block. A graph's own views do not own it."""

    def __init__(self, returned: list[Any], block: Any) -> None:
        self._returned, self._block = returned, block

    def __del__(self) -> None:
        self._returned.append(self._block)
