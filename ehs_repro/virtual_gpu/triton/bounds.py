"""Checks every address that a kernel loads from or stores to against the allocations."""

import bisect
import sys
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import triton
from triton.runtime import interpreter

from ..cuda import memory
from ..cuda.races.access_log import Work, access_log
from ..cuda.races.footprints import Scattered
from ..errors import IllegalAddressError
from ..replacing import replace

_MACHINERY = (str(Path(triton.__file__).parent), str(Path(__file__).parents[1]))
raw = interpreter._interpreter


class Launch:
    """The kernel that is running, and the allocations that it is known to reach."""

    def __init__(self, name: str, storages: list[Any]) -> None:
        self.name = name
        self._storages = storages  # So that a graph never replays into freed host memory.
        self._spans = sorted([(start := s.data_ptr(), start + s.nbytes()) for s in storages])
        self.touched: dict[tuple[int, int, bool], list[Any]] | None = None
        """For the race checker: addresses, by allocation's end, width and whether written."""

    def _end_of(self, address: int) -> int:
        """Where the allocation that holds this address ends, or 0."""
        start, end = 0, 0
        if at := bisect.bisect(self._spans, (address + 1,)):
            start, end = self._spans[at - 1]
        if address >= end:  # Not an argument's: vLLM also passes addresses inside tensors.
            if (storage := memory.allocation_at(address)) is None:
                return 0
            start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            bisect.insort(self._spans, (start, end))
        return end

    def holds(self, start: int, end: int) -> bool:
        """Whether one allocation has all these bytes."""
        return 0 < end <= self._end_of(start)

    def check(self, access: str, addresses: Any, mask: Any, width: int) -> None:
        if addresses.size > 1 or mask.item():
            self.check_each(access, addresses[mask] if addresses.size > 1 else addresses, width)

    def check_each(self, access: str, used: Any, width: int) -> None:
        if used.size == 1:
            low = high = used.item()
        elif used.size:
            low, high = int(np.minimum.reduce(used)), int(np.maximum.reduce(used))
        else:
            return
        while True:
            end = self._end_of(low)
            if self.touched is not None:
                self.touched.setdefault((end, width, access != "loads"), []).append(used)
            if high + width <= end:
                return
            if low + width > end:
                raise IllegalAddressError(
                    f"the Triton kernel {self.name} {access} outside every allocation, at {_line()}"
                )
            used = used[used > end - width]
            low = int(used.min())

    def note_accesses(self, work: Work) -> None:
        starts = {end: start for start, end in self._spans}
        for (end, width, writes), parts in (self.touched or {}).items():
            access_log.note(
                work, memory.allocation_at(starts[end]), Scattered(parts, width), writes
            )


def _line() -> str:
    frame: FrameType = sys._getframe()
    while frame.f_code.co_filename.startswith(_MACHINERY) and frame.f_back:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


running = Launch("", [])


def _load(addresses: Any, mask: Any, other: Any, dtype: Any) -> Any:
    running.check("loads", addresses, np.asarray(mask, bool), dtype.itemsize)
    return raw.load(addresses, mask, other, dtype)


def _store(addresses: Any, values: Any, mask: Any) -> Any:
    running.check("stores", addresses, np.asarray(mask, bool), values.itemsize)
    return raw.store(addresses, values, mask)


def _atomic_rmw(kind: Any, addresses: Any, values: Any, mask: Any, order: Any) -> Any:
    running.check("updates memory", addresses, np.asarray(mask, bool), values.itemsize)
    return raw.atomic_rmw(kind, addresses, values, mask, order)


def _atomic_cas(addresses: Any, expected: Any, values: Any, order: Any) -> Any:
    running.check("updates memory", addresses, np.ones(addresses.shape, bool), values.itemsize)
    return raw.atomic_cas(addresses, expected, values, order)


def install() -> None:
    checked = SimpleNamespace(**vars(raw))
    replace(checked, load=_load, store=_store, atomic_rmw=_atomic_rmw, atomic_cas=_atomic_cas)
    replace(interpreter, _interpreter=checked)
