"""Checks that every load and store of a Triton kernel falls inside an allocation."""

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

_INTERPRETER_PATHS = (str(Path(triton.__file__).parent), str(Path(__file__).parents[1]))
raw = interpreter._interpreter
"""The interpreter's original load, store and atomic functions, which check no bounds."""


class Launch:
    """Checks the addresses that one Triton kernel launch accesses against the live allocations.

    It also collects those addresses for the race checker.
    """

    def __init__(self, name: str, storages: list[Any]) -> None:
        self.name = name
        # Keep the storages alive, so that a graph replay never touches freed host memory.
        self._storages = storages
        self._spans = sorted([(start := s.data_ptr(), start + s.nbytes()) for s in storages])
        self.touched: dict[tuple[int, int, bool], list[Any]] | None = None
        """The accessed addresses, keyed by (allocation end, element width, is a write).

        This is None unless the race checker is on.
        """

    def _end_of(self, address: int) -> int:
        """Return the end address of the allocation that contains `address`, or 0 if none does."""
        start, end = 0, 0
        if at := bisect.bisect(self._spans, (address + 1,)):
            start, end = self._spans[at - 1]
        # The address may be outside every argument, because vLLM also passes pointers stored in
        # tensors.
        if address >= end:
            if (storage := memory.allocation_at(address)) is None:
                return 0
            start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            bisect.insort(self._spans, (start, end))
        return end

    def holds(self, start: int, end: int) -> bool:
        """Return True if a single allocation contains all the bytes from `start` to `end`."""
        return 0 < end <= self._end_of(start)

    def check(self, access: str, addresses: Any, mask: Any, width: int) -> None:
        """Raise IllegalAddressError if an address that `mask` enables is outside every allocation.

        `access` is the verb for the error message, and `width` is the element size in bytes.
        """
        if addresses.size > 1 or mask.item():
            self.check_each(access, addresses[mask] if addresses.size > 1 else addresses, width)

    def check_each(self, access: str, used: Any, width: int) -> None:
        """Raise IllegalAddressError if any address in `used` is outside every allocation.

        `access` is the verb for the error message, such as "loads", and `width` is the element size
        in bytes. If the race checker is on, the addresses are also saved for it in `self.touched`.
        """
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
                    f"the Triton kernel {self.name} {access} outside every allocation, "
                    f"at {_kernel_line()}"
                )
            used = used[used > end - width]
            low = int(used.min())

    def note_accesses(self, work: Work) -> None:
        """Report the accesses of this launch to the race checker's access log."""
        starts = {end: start for start, end in self._spans}
        for (end, width, writes), parts in (self.touched or {}).items():
            access_log.note(
                work, memory.allocation_at(starts[end]), Scattered(parts, width), writes
            )


def _kernel_line() -> str:
    """Return `file:line` of the kernel statement that is running."""
    frame: FrameType = sys._getframe()
    while frame.f_code.co_filename.startswith(_INTERPRETER_PATHS) and frame.f_back:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


running = Launch("", [])
"""The bounds checker of the Triton kernel launch that is currently running."""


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
