"""The driver's `cuMemcpyBatchAsync`, which copies between raw addresses on the current stream."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import IllegalAddressError
from . import memory
from .launches import launch, running_work
from .races.access_log import Work, access_log
from .races.clocks import host_clocks
from .races.footprints import Scattered


class _Range(NamedTuple):
    """The source or the destination of one copy."""

    storage: Any
    """The device or pinned allocation that holds the range, or None for pageable host memory."""
    address: int
    size: int

    @property
    def is_on_device(self) -> bool:
        return self.storage is not None and not hasattr(self.storage, "pinned")


def copy_batch(
    destinations: Sequence[int], sources: Sequence[int], sizes: Sequence[int], in_any_order: bool
) -> None:
    """Launch one batch of copies, each of `sizes[i]` bytes from `sources[i]` to `destinations[i]`.

    `in_any_order` is CU_MEMCPY_SRC_ACCESS_ORDER_ANY, which lets the GPU read the sources before the
    stream's earlier work and waits have finished. Raise IllegalAddressError for a copy that runs
    past the end of an allocation, or that has no end in device memory and one in unknown memory.
    """
    copies = [
        (_range_at(destination, size), _range_at(source, size))
        for destination, source, size in zip(destinations, sources, sizes, strict=True)
        if size
    ]
    for ends in copies:
        # An unknown address may be pageable memory, but only opposite an address on the device.
        if any(end.storage is None for end in ends) and not any(end.is_on_device for end in ends):
            raise IllegalAddressError("a batched copy uses an address outside every allocation")
    if copies:
        launch(functools.partial(_run, copies, in_any_order))


def _range_at(address: int, size: int) -> _Range:
    storage = memory.allocation_at(address)
    if storage is not None and address + size > storage.data_ptr() + storage.nbytes():
        raise IllegalAddressError(
            f"a batched copy of {size} bytes runs past the end of an allocation of "
            f"{storage.nbytes()} bytes"
        )
    return _Range(storage, address, size)


def _run(copies: list[tuple[_Range, _Range]], in_any_order: bool) -> None:
    if work := running_work():
        reading = _without_stream_order(work) if in_any_order else work
        _note(reading, [source for _, source in copies], writes=False)
        _note(work, [destination for destination, _ in copies], writes=True)
    for destination, source in copies:
        ctypes.memmove(destination.address, source.address, source.size)


def _without_stream_order(work: Work) -> Work:
    """Return `work`, ordered only after the launches that the calling thread has waited for."""
    assert work.stream_key
    return work._replace(
        clock=host_clocks.thread.clock | {work.stream_key: work.clock[work.stream_key]}
    )


def _note(work: Work, ranges: list[_Range], writes: bool) -> None:
    """Report accesses to the race checker, as one for each allocation and size of range."""
    groups = defaultdict[tuple[int, int], list[_Range]](list)
    for each in ranges:
        if each.storage is not None:
            groups[each.storage.data_ptr(), each.size].append(each)
    for (_, size), group in groups.items():
        addresses = np.array([each.address for each in group], np.int64)
        access_log.note(work, group[0].storage, Scattered([addresses], size), writes)
