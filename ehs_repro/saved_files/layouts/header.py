"""Parses a safetensors header, to get the tensor offsets that the library does not expose."""

import json
import math
import os
from typing import IO, Any, BinaryIO

from .sample import DamagedError, NotStatesError, StoredTensor, width_of

_MAX_HEADER_BYTES = 16 << 20


def _stored(entry: dict[str, object], data_start: int) -> tuple[StoredTensor, int]:
    """Return the tensor that a header entry describes, and the file offset at which it ends."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            sizes_fit = all(type(size) is int and size >= 0 for size in shape) and 0 <= start <= end
            width = width_of(dtype)
            if sizes_fit and (width is None or math.prod(shape) * width == end - start):
                return StoredTensor.packed(
                    dtype, tuple(shape), data_start + start
                ), data_start + end
    raise ValueError("its header gives a tensor an invalid shape or byte range")


def read_entries(file: IO[bytes], size: int) -> tuple[dict[str, Any], int]:
    """Return each tensor's header entry, and the offset at which the tensors' data starts.

    Raises ValueError for a file that is not safetensors.
    """
    file.seek(0)
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) == 9 and (start[8:] != b"{" or length > _MAX_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    if size < 9 or size < 8 + length:
        raise DamagedError("truncated", f"it ends inside its header, after {size} bytes")
    file.seek(8)
    entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return entries, 8 + length


def read_header(file: BinaryIO) -> dict[str, StoredTensor]:
    """Return where each tensor of a hidden-states file is stored, and check the file's size."""
    size = os.fstat(file.fileno()).st_size
    entries, data_start = read_entries(file, size)
    # Other files, such as weights, are skipped before the size check, even if they are truncated.
    if not entries.keys() & {"hidden_states", "token_ids"}:
        raise NotStatesError
    tensors = {name: _stored(entry, data_start) for name, entry in entries.items()}
    needed = max(end for _, end in tensors.values())
    if size < needed:
        raise DamagedError("truncated", f"it has {size} of {needed} bytes")
    if size > needed:
        raise ValueError(f"it has {size - needed} extra bytes after its last tensor")
    return {name: tensor for name, (tensor, _) in tensors.items()}
