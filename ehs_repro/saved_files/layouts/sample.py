"""One saved request, whatever its layout: where its bytes are, and how to read them in pieces."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

# Small enough that the passes after the read find it in the processor's cache.
_PIECE_BYTES = 512 << 10
INTEGERS = {"I64": "<i8", "I32": "<i4", "I16": "<i2", "U64": "<u8", "U32": "<u4", "U16": "<u2"}
_BYTES = {"BOOL": "u1", "U8": "u1", "I8": "i1"}


class FloatType(NamedTuple):
    """Floats are judged by their bits. Without the sign, those order as their sizes do."""

    width: int
    least_nan: int
    infinity: int | None


FLOATS = {
    "F8_E4M3": FloatType(1, 0x7F, None),
    "F8_E5M2": FloatType(1, 0x7D, 0x7C),
    "BF16": FloatType(2, 0x7F81, 0x7F80),
    "F16": FloatType(2, 0x7C01, 0x7C00),
    "F32": FloatType(4, 0x7F80_0001, 0x7F80_0000),
    "F64": FloatType(8, (0x7FF << 52) + 1, 0x7FF << 52),
}


class DamagedError(Exception):
    def __init__(self, kind: str, detail: str, certain: bool = True) -> None:
        super().__init__(detail)
        self.kind, self.certain = kind, certain


class OnlyTokensError(DamagedError):
    """It is damaged only if it was meant to hold states too."""

    def __init__(self, certain: bool) -> None:
        super().__init__("missing-key", "it has no hidden states", certain)


class CannotTellError(Exception):
    """It may well be sound."""


class NotStatesError(Exception):
    """It holds something else, such as an optimizer's state."""


def width_of(dtype: str) -> int | None:
    if dtype in FLOATS:
        return FLOATS[dtype].width
    whole = INTEGERS | _BYTES
    return np.dtype(whole[dtype]).itemsize if dtype in whole else None


def as_floats(bits: Any, dtype: str) -> Any:
    if dtype == "BF16":
        return (bits.astype("<u4") << 16).view("<f4")
    if dtype == "F8_E5M2":
        return (bits.astype("<u2") << 8).view("<f2").astype("<f4")
    if dtype == "F8_E4M3":  # As the upper bits of a float16, it is 256 times too small.
        wide = bits.astype("<u2")
        values = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view("<f2").astype("<f4") * 256
        return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)
    return np.ascontiguousarray(bits).view(f"<f{bits.itemsize}").astype("<f4")


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    start: int

    @classmethod
    def packed(cls, dtype: str, shape: tuple[int, ...], start: int) -> "Stored":
        return cls(
            dtype, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))), start
        )

    def unbatched(self, rank: int) -> "Stored":
        is_batched = len(self.shape) == rank + 1 and self.shape[0] == 1
        return replace(self, shape=self.shape[1:], strides=self.strides[1:]) if is_batched else self

    def split(self, hidden: int) -> "Stored":
        """[tokens, layers * hidden] as [tokens, layers, hidden]."""
        (rows, size), (step, inner) = self.shape, self.strides
        return replace(
            self, shape=(rows, size // hidden, hidden), strides=(step, inner * hidden, inner)
        )

    def bits(self, file: BinaryIO, first: int = 0, count: int | None = None) -> Any:
        width = width_of(self.dtype) or 1
        shape = (min(self.shape[0] - first, count or self.shape[0]), *self.shape[1:])
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))
        buffer = np.empty(extent if math.prod(shape) else 0, f"<u{width}")
        offset = self.start + first * self.strides[0] * width
        if os.preadv(file.fileno(), [buffer.data], offset) < buffer.nbytes:
            raise CannotTellError("it became shorter while it was read")
        return np.lib.stride_tricks.as_strided(
            buffer, shape, [step * width for step in self.strides]
        )


@dataclass(frozen=True)
class Parts:
    layout: str
    states: list[Stored]
    """Side by side, each [tokens, layers, hidden]."""
    token_ids: Stored | None
    scales: Stored | None = None
    loss_mask: Stored | None = None
    attention_mask: Stored | None = None
    has_unknown_tensors: bool = False
    """Whether it has tensors under other keys, one of which may replace a missing one."""


@dataclass(frozen=True)
class Sample:
    file: BinaryIO
    parts: Parts

    @property
    def dtype(self) -> str:
        return self.parts.states[0].dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, _, hidden = self.parts.states[0].shape
        return rows, sum(block.shape[1] for block in self.parts.states), hidden

    @property
    def is_unsplit(self) -> bool:
        """With no final state beside its layers, nothing in the file says how wide one is."""
        return self.parts.layout != "safetensors" and self.shape[1] == 1

    def loss_mask(self) -> Any:
        return self._mask(self.parts.loss_mask)

    def attention_mask(self) -> Any:
        return self._mask(self.parts.attention_mask)

    def _mask(self, mask: Stored | None) -> Any:
        """Return None unless it is a list of numbers."""
        if mask is None or len(mask.shape) != 1 or not width_of(mask.dtype):
            return None
        bits = mask.bits(self.file).copy()
        if mask.dtype in FLOATS:
            return as_floats(bits, mask.dtype)
        return bits.view((INTEGERS | _BYTES)[mask.dtype])

    def token_ids(self) -> Any:
        """None unless they are a list of integers."""
        ids = self.parts.token_ids
        if ids is None or len(ids.shape) != 1 or ids.dtype not in INTEGERS:
            return None
        return ids.bits(self.file).copy().view(INTEGERS[ids.dtype]).astype("<i8")

    def scales(self) -> Any:
        """[tokens, 1, 1], or None."""
        scales = self.parts.scales
        return scales and as_floats(scales.bits(self.file), scales.dtype).reshape(-1, 1, 1)

    def pieces(self) -> Iterator[tuple[int, Any]]:
        """A few rows at a time, as bits, after the index of the first."""
        rows, columns, hidden = self.shape
        count = max(_PIECE_BYTES // (columns * hidden * FLOATS[self.dtype].width), 1)
        for first in range(0, rows, count):
            blocks = [block.bits(self.file, first, count) for block in self.parts.states]
            yield first, np.concatenate(blocks, axis=1) if blocks[1:] else blocks[0]

    def values(self) -> Iterator[Any]:
        scales = self.scales()
        for first, bits in self.pieces():
            floats = as_floats(bits, self.dtype)
            yield floats if scales is None else floats * scales[first : first + len(bits)]
