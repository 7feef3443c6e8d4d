"""A fast way to wrap a NumPy array in a Triton tensor."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_templates: dict[tuple[str, tuple[int, ...] | None], dict[str, Any]] = {}


def tensor_of(data: Any, scalar: Any, is_block: bool) -> Any:
    """Return a Triton tensor of element type `scalar` that wraps the NumPy array `data`.

    If `is_block`, the tensor has `data`'s shape (Triton calls a non-scalar tensor a block).
    Otherwise it is a scalar. It is built by copying the attributes of a cached tensor, to skip the
    type checks in `tl.tensor`.
    """
    handle = object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, scalar, {}
    key = (scalar.name, data.shape if is_block else None)
    if key not in _templates:
        full_type = tl.block_type(scalar, list(data.shape)) if is_block else scalar
        _templates[key] = vars(tl.tensor(handle, full_type))
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(_templates[key], handle=handle)
    return tensor
