"""Device memory, which is host memory that torch sees as the storage of a CUDA tensor.

Each allocation has a known address range, and is filled with poison values, such as NaN, so that
reads of uninitialized memory show up. A CUDA graph's pool reuses freed blocks in later captures.
The other ways in which torch's caching allocator reuses memory are not modelled.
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
# Larger blocks are not poisoned. They are fresh mappings, which read as zeros and use no physical
# memory until they are touched.
_MAX_POISONED_BYTES = 256 << 20
_CPU = torch.device("cpu")
_empty = torch.empty
_storage_at = torch._C._construct_storage_from_data_pointer
_device_tensor = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata


class _Allocation(weakref.ref[Any]):
    """A weak reference to a storage that kernels may access: device memory or pinned memory."""

    __slots__ = ("end", "start")
    start: int
    end: int


_reachable: dict[int, _Allocation] = {}
"""All live allocations that kernels may access, by start address."""


def _forget(allocation: _Allocation) -> None:
    if _reachable.get(allocation.start) is allocation:
        _reachable.pop(allocation.start, None)


def make_reachable(storage: Any) -> _Allocation:
    """Register a CPU storage as memory that kernels may access, for as long as it is alive."""
    allocation = _Allocation(storage, _forget)
    allocation.start = start = storage.data_ptr()
    allocation.end = start + storage.nbytes()
    _reachable[start] = allocation
    return allocation


def allocation_at(address: int) -> Any:
    """Return the CPU storage of the device or pinned allocation that holds `address`, or None."""
    if allocation := _reachable.get(address):
        return allocation()
    starts, outermost = sorted(_reachable), None
    for start in reversed(starts[: bisect.bisect(starts, address)]):
        if (allocation := _reachable.get(start)) and (storage := allocation()) is not None:
            if address < allocation.end:
                outermost = storage
            if storage.resizable() and storage.data_ptr() == start:
                # This storage owns its memory, so no storage at a lower address can contain it.
                break
    return outermost


def host_storage_at(address: int, size: int) -> Any:
    """Return a CPU storage for `size` bytes at `address`, which does not own that memory."""
    return _storage_at(address, _CPU, size)


def host_storage(tensor: torch.Tensor) -> Any:
    """Return the CPU storage that holds a CUDA tensor's bytes."""
    storage = tensor.untyped_storage()
    try:
        return storage.host
    except AttributeError:  # The tensor was made from a raw pointer, for example by DLPack.
        storage.host = host_storage_at(storage.data_ptr(), storage.nbytes())
        storage.host.owner = allocation_at(storage.data_ptr())
        return storage.host


@functools.cache
def _empty_tensor_factory(dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Return a function that creates an empty CPU tensor of this dtype."""
    return _empty(0, dtype=dtype, device=_CPU).new


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor that shares a CUDA tensor's bytes, without synchronizing.

    The view keeps the memory valid, but does not own it: a graph's pool can still reuse the block
    once the CUDA tensor is freed.
    """
    dtype = tensor.dtype
    view = _empty_tensor_factory(dtype)().set_(
        host_storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return view.conj() if dtype.is_complex and tensor.is_conj() else view


def device_storage(host: Any) -> Any:
    """Return a CUDA storage that shares the bytes of the CPU storage `host`.

    The address range is also registered as valid for kernels, so that `allocation_at` finds it.
    """
    allocation = make_reachable(host)
    storage = _storage_at(allocation.start, device.current(), allocation.end - allocation.start)
    storage.host = host
    return storage


def on_device(view: torch.Tensor) -> torch.Tensor:
    """Return a CUDA tensor that shares a CPU tensor's bytes."""
    storage = device_storage(view.untyped_storage())
    return tensor_in(storage, view.storage_offset(), view.shape, view.stride(), view.dtype)


def tensor_in(
    storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Return a CUDA tensor with the given layout on a CUDA storage."""
    layout = {"size": shape, "stride": strides, "storage_offset": offset, "dtype": dtype}
    return _device_tensor(layout, storage)


def new_block(size: int, dtype: torch.dtype, is_zeroed: bool) -> Any:
    """Return a CPU storage of `size` bytes that holds poison values, or zeros if `is_zeroed`.

    The poison is NaN for floats, True for booleans, and for integers a value that is far too large
    to be a valid index. A block of more than 256 MiB is not filled, and reads as zeros.
    """
    if size > _MAX_POISONED_BYTES:
        return _empty(size, dtype=torch.uint8, device=_CPU).untyped_storage()
    is_float = dtype.is_floating_point or dtype.is_complex
    poison = 0xFF if is_float else 1 if dtype is torch.bool else POISON_BYTE
    block = torch._C.StorageBase.__new__(torch.UntypedStorage, size)
    ctypes.memset(block.data_ptr(), 0 if is_zeroed else poison, size)
    return block


def span_bytes(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """Return the size of the smallest storage that can hold a tensor with this layout."""
    last = sum(map(operator.mul, shape, strides)) - sum(strides)
    return (last + 1) * dtype.itemsize if math.prod(shape) else 0


class Pool:
    """A memory pool that CUDA graphs share. A block freed in one capture can be reused later."""

    def __init__(self) -> None:
        self._free: list[Any] = []
        self._returned: list[Any] = []
        """Freed blocks that have not yet been moved to `_free`.

        They are kept separately because the garbage collector can free a block while `allocate` is
        searching `_free`.
        """

    def allocate(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_zeroed: bool
    ) -> torch.Tensor:
        """Return a CUDA tensor in the smallest free block that fits, or else in a new block.

        `is_zeroed` applies only to a new block. A reused block keeps its old contents.
        """
        while self._returned:
            bisect.insort(self._free, self._returned.pop(), key=len)
        size = span_bytes(shape, strides, dtype)
        fitting = bisect.bisect_left(self._free, size, key=len)
        reusable = size and fitting < len(self._free)
        block = self._free.pop(fitting) if reusable else new_block(size, dtype, is_zeroed)
        tensor = tensor_in(device_storage(block), 0, shape, strides, dtype)
        if size:
            tensor.untyped_storage().lease = _Lease(self._returned, block)
        return tensor


class _Lease:
    """Returns a block to its pool when the last CUDA tensor that uses the block is freed.

    A captured graph refers to the block through CPU views, which do not keep the block reserved.
    """

    def __init__(self, returned: list[Any], block: Any) -> None:
        self._returned, self._block = returned, block

    def __del__(self) -> None:
        self._returned.append(self._block)
