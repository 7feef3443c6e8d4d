"""Reads a safetensors header, for the offsets that the library's own reader keeps hidden."""

import json
import math
import os
from dataclasses import dataclass
from typing import BinaryIO

_MAX_HEADER_BYTES = 16 << 20
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I32": 4, "I64": 8}


class TruncatedError(Exception):
    pass


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: list[int]
    start: int
    end: int


def _stored(entry: dict[str, object], data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            sizes_fit = all(type(size) is int and size >= 0 for size in shape) and 0 <= start <= end
            item = _ITEM_BYTES.get(dtype)
            if sizes_fit and (item is None or math.prod(shape) * item == end - start):
                return Stored(dtype, shape, data_start + start, data_start + end)
    raise ValueError("a tensor's shape and offsets disagree")


def read_header(file: BinaryIO) -> dict[str, Stored]:
    """Raises ValueError for a file that is not safetensors."""
    size = os.fstat(file.fileno()).st_size
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) == 9 and (start[8:] != b"{" or length > _MAX_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    if size < 9 or size < 8 + length:
        raise TruncatedError(f"it ends inside its header, after {size} bytes")
    file.seek(8)
    entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    tensors = {name: _stored(entry, 8 + length) for name, entry in entries.items()}
    needed = max((tensor.end for tensor in tensors.values()), default=8 + length)
    if size < needed:
        raise TruncatedError(f"it has {size} of {needed} bytes")
    if size > needed:
        raise ValueError(f"{size - needed} bytes follow its last tensor")
    return tensors
