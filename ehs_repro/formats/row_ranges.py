"""Sets of row numbers, stored as ranges so that a fully damaged file takes only a few bytes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class RowRanges:
    """An immutable set of row numbers. Iterating over it yields them in ascending order."""

    _bounds: bytes = b""
    """The start and the exclusive end of each range, in ascending order, as 32-bit integers."""

    @classmethod
    def from_bounds(cls, bounds: Any) -> "RowRanges":
        """Build the set from (start, exclusive end) pairs in ascending order, nested or flat."""
        return cls(np.asarray(bounds, np.uint32).tobytes())

    @classmethod
    def from_mask(cls, mask: Any) -> "RowRanges":
        return cls.from_bounds(np.flatnonzero(np.diff(mask, prepend=False, append=False)))

    @classmethod
    def from_rows(cls, rows: Iterable[int]) -> "RowRanges":
        return cls.from_mask(np.bincount(np.fromiter(rows, np.int64)) > 0)

    @property
    def bounds(self) -> list[list[int]]:
        """The [start, exclusive end] of each range."""
        return np.frombuffer(self._bounds, np.uint32).reshape(-1, 2).tolist()

    def __iter__(self) -> Iterator[int]:
        for start, end in self.bounds:
            yield from range(start, end)

    def __len__(self) -> int:
        return sum(end - start for start, end in self.bounds)


class RowCollector:
    """Collects row numbers in any order, using one bit per row, to build a RowRanges."""

    __slots__ = ("_bits",)

    def __init__(self) -> None:
        self._bits = bytearray()

    def add(self, row: int) -> None:
        if (extra_bytes := row // 8 + 1 - len(self._bits)) > 0:
            self._bits += bytes(extra_bytes)
        self._bits[row // 8] |= 0x80 >> row % 8

    def ranges(self) -> RowRanges:
        return RowRanges.from_mask(np.unpackbits(np.frombuffer(self._bits, np.uint8)) > 0)
