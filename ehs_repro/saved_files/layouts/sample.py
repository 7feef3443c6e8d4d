"""Describes where one request's saved tensors are in a file, and reads them in pieces."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

# A piece is small enough to stay in the CPU cache while the checks make several passes over it.
_PIECE_BYTES = 512 << 10
INTEGERS = {"I64": "<i8", "I32": "<i4", "I16": "<i2", "U64": "<u8", "U32": "<u4", "U16": "<u2"}
_BYTES = {"BOOL": "u1", "U8": "u1", "I8": "i1"}


class FloatType(NamedTuple):
    """A float dtype's size, and the bit patterns by which to find NaN and infinity in raw data.

    With the sign bit cleared, floats' bit patterns sort in the same order as their magnitudes, so
    values can be checked as unsigned integers, without converting them.
    """

    width: int
    """The size of one value in bytes."""
    lowest_nan: int
    """The lowest bit pattern that is a NaN."""
    infinity: int | None
    """The bit pattern of infinity, or None if the dtype has none."""


FLOATS = {
    "F8_E4M3": FloatType(1, 0x7F, None),
    "F8_E5M2": FloatType(1, 0x7D, 0x7C),
    "BF16": FloatType(2, 0x7F81, 0x7F80),
    "F16": FloatType(2, 0x7C01, 0x7C00),
    "F32": FloatType(4, 0x7F80_0001, 0x7F80_0000),
    "F64": FloatType(8, (0x7FF << 52) + 1, 0x7FF << 52),
}


class DamagedError(Exception):
    """The file is too damaged to read further.

    The arguments become an audit finding. `kind` is a key of `audit_results.KINDS`, and `certain`
    is False if a healthy file could look the same.
    """

    def __init__(self, kind: str, detail: str, certain: bool = True) -> None:
        super().__init__(detail)
        self.kind, self.certain = kind, certain


class OnlyTokensError(DamagedError):
    """The file has token ids but no hidden states.

    `certain` is False if the file has tensors under unknown keys, which may be its hidden states.
    """

    def __init__(self, certain: bool) -> None:
        super().__init__("missing-key", "it has no hidden states", certain)


class CannotJudgeError(Exception):
    """The file cannot be checked, for example because its layout is unknown. It may be healthy."""


class NotStatesError(Exception):
    """The file holds something other than hidden states, such as an optimizer's state."""


def width_of(dtype: str) -> int | None:
    """Return the size in bytes of one value of a safetensors dtype, or None if it is unknown."""
    if dtype in FLOATS:
        return FLOATS[dtype].width
    integer_dtypes = INTEGERS | _BYTES
    return np.dtype(integer_dtypes[dtype]).itemsize if dtype in integer_dtypes else None


def as_floats(bits: Any, dtype: str) -> Any:
    """Convert raw bits, given as unsigned integers, from the float format `dtype` to float32."""
    if dtype == "BF16":
        return (bits.astype("<u4") << 16).view("<f4")
    if dtype == "F8_E5M2":
        return (bits.astype("<u2") << 8).view("<f2").astype("<f4")
    if dtype == "F8_E4M3":
        # Shifted into a float16, the value is 256 times too small, as the exponent biases differ.
        wide = bits.astype("<u2")
        values = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view("<f2").astype("<f4") * 256
        return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)
    return np.ascontiguousarray(bits).view(f"<f{bits.itemsize}").astype("<f4")


@dataclass(frozen=True)
class StoredTensor:
    """The dtype, shape and location of a tensor in a file. It holds none of the tensor's data."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides, counted in elements."""
    start: int
    """The byte offset of the first element in the file."""

    @classmethod
    def packed(cls, dtype: str, shape: tuple[int, ...], start: int) -> "StoredTensor":
        """Describe a contiguous tensor."""
        return cls(
            dtype, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))), start
        )

    def unbatched(self, rank: int) -> "StoredTensor":
        """Drop a leading dimension of size 1, if that leaves `rank` dimensions."""
        is_batched = len(self.shape) == rank + 1 and self.shape[0] == 1
        return replace(self, shape=self.shape[1:], strides=self.strides[1:]) if is_batched else self

    def split(self, hidden: int) -> "StoredTensor":
        """Return a view of [tokens, layers * hidden] as [tokens, layers, hidden]."""
        (rows, size), (step, inner) = self.shape, self.strides
        return replace(
            self, shape=(rows, size // hidden, hidden), strides=(step, inner * hidden, inner)
        )

    def bits(self, file: BinaryIO, first: int = 0, count: int | None = None) -> Any:
        """Read `count` rows from row `first`, by default all rows, as raw unsigned integers."""
        width = width_of(self.dtype) or 1
        shape = (min(self.shape[0] - first, count or self.shape[0]), *self.shape[1:])
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))
        buffer = np.empty(extent if math.prod(shape) else 0, f"<u{width}")
        offset = self.start + first * self.strides[0] * width
        if os.preadv(file.fileno(), [buffer.data], offset) < buffer.nbytes:
            raise CannotJudgeError("it became shorter while it was being read")
        return np.lib.stride_tricks.as_strided(
            buffer, shape, [step * width for step in self.strides]
        )


@dataclass(frozen=True)
class Parts:
    """The locations of one file's hidden states, token ids, fp8 scales and masks."""

    layout: str
    states: list[StoredTensor]
    """Tensors of [tokens, layers, hidden], to be concatenated along the layer axis."""
    token_ids: StoredTensor | None
    scales: StoredTensor | None = None
    loss_mask: StoredTensor | None = None
    attention_mask: StoredTensor | None = None
    has_unknown_tensors: bool = False
    """Whether there are tensors under other keys. A tensor that seems missing may be among them."""


@dataclass(frozen=True)
class Sample:
    """An open file that holds one request's hidden states, with one interface for every layout."""

    file: BinaryIO
    parts: Parts

    @property
    def dtype(self) -> str:
        return self.parts.states[0].dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the hidden states: (tokens, saved layers, hidden size)."""
        rows, _, hidden = self.parts.states[0].shape
        return rows, sum(block.shape[1] for block in self.parts.states), hidden

    @property
    def has_unknown_layer_width(self) -> bool:
        """Whether what looks like one saved layer may really be several layers, concatenated.

        A torch.save file stores its layers as one [tokens, layers * hidden] tensor. The hidden size
        can be inferred only if the file has a second tensor with a single layer, such as the last
        layer's output. Files saved for DFlash drafters have no such tensor.
        """
        return self.parts.layout != "safetensors" and self.shape[1] == 1

    def loss_mask(self) -> Any:
        return self._mask(self.parts.loss_mask)

    def attention_mask(self) -> Any:
        return self._mask(self.parts.attention_mask)

    def _mask(self, mask: StoredTensor | None) -> Any:
        """Read a mask. Return None unless it is a one-dimensional tensor of a known dtype."""
        if mask is None or len(mask.shape) != 1 or not width_of(mask.dtype):
            return None
        bits = mask.bits(self.file).copy()
        if mask.dtype in FLOATS:
            return as_floats(bits, mask.dtype)
        return bits.view((INTEGERS | _BYTES)[mask.dtype])

    def token_ids(self) -> Any:
        """Read the token ids. Return None unless they are a one-dimensional integer tensor."""
        ids = self.parts.token_ids
        if ids is None or len(ids.shape) != 1 or ids.dtype not in INTEGERS:
            return None
        return ids.bits(self.file).copy().view(INTEGERS[ids.dtype]).astype("<i8")

    def scales(self) -> Any:
        """Read the fp8 scales as [tokens, 1, 1]. Return None if the file has no scales."""
        scales = self.parts.scales
        return scales and as_floats(scales.bits(self.file), scales.dtype).reshape(-1, 1, 1)

    def pieces(self) -> Iterator[tuple[int, Any]]:
        """Yield the states a few rows at a time, as (index of the first row, raw bits)."""
        rows, columns, hidden = self.shape
        count = max(_PIECE_BYTES // (columns * hidden * FLOATS[self.dtype].width), 1)
        for first in range(0, rows, count):
            blocks = [block.bits(self.file, first, count) for block in self.parts.states]
            yield first, np.concatenate(blocks, axis=1) if blocks[1:] else blocks[0]

    def values(self) -> Iterator[Any]:
        """Yield the states a few rows at a time, as float32 with any fp8 scales applied."""
        scales = self.scales()
        for first, bits in self.pieces():
            floats = as_floats(bits, self.dtype)
            yield floats if scales is None else floats * scales[first : first + len(bits)]
