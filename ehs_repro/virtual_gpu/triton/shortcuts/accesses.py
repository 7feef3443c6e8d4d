"""Faster versions of the Triton interpreter's `tl.load` and `tl.store`, for simple arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ..tensors import tensor_of
from .arithmetic import converted
from .values import ELEMENTS, INTEGERS, data_if_type, filled, integer_data, literal


def _broadcast_mask(pointer: Any, mask: Any) -> Any:
    """Return `mask` broadcast to the pointer's shape, or None if the interpreter must run.

    The faster `tl.load` and `tl.store` need a pointer (not a block pointer) to int32, int64,
    float32, float16 or bfloat16, and a mask that does not broadcast the pointer to a larger shape.
    """
    if not (type(pointer) is tl.tensor and pointer.dtype.is_ptr()):
        return None
    # A block pointer has no array of addresses.
    if (addresses := getattr(pointer.handle, "data", None)) is None:
        return None
    if getattr(pointer.dtype.element_ty, "name", "") not in ELEMENTS or not addresses.ndim:
        return None
    if mask is None:
        return np.ones(addresses.shape, bool)
    given = data_if_type(mask, "int1", np.bool_)
    if not given or given[1] > pointer.type.is_block() or given[0].ndim > addresses.ndim:
        return None
    sizes = zip(given[0].shape[::-1], addresses.shape[::-1], strict=False)
    if any(size not in (1, whole) for size, whole in sizes):
        return None
    return filled(addresses.shape, given[0], bool)


def fast_load(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster `tl.load`, which passes the calls that it cannot handle to `original`.

    It handles pointers (not block pointers) to int32, int64, float32, float16 or bfloat16. The
    load's `other` argument must be absent, -inf or a constant of magnitude up to 2048 (for
    bfloat16, absent or zero).
    """

    def load(pointer: Any, mask: Any = None, other: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _broadcast_mask(pointer, mask)) is not None and (
            other is None or mask is not None
        ):
            element = pointer.dtype.element_ty
            kind = ELEMENTS[element.name]
            if (value := 0 if other is None else literal(other, kind)) is not None:
                fill = filled(enabled.shape, value, kind)
                data = interpreter._interpreter.load(pointer.handle.data, enabled, fill, fill.dtype)
                return tensor_of(data, element, pointer.type.is_block())
        return original(pointer, mask, other, *rest, **options)

    return load


def fast_store(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster `tl.store`, which passes the calls that it cannot handle to `original`.

    It handles pointers (not block pointers) to int32, int64, float32, float16 or bfloat16, where
    the value is a scalar or has the pointer's shape.
    """

    def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _broadcast_mask(pointer, mask)) is not None:
            element = pointer.dtype.element_ty
            name = element.name
            if name in INTEGERS:
                given = integer_data(value)
            else:
                given = data_if_type(converted(value, element), name, ELEMENTS[name])
            if given and given[0].shape in ((1,), enabled.shape):
                data = filled(enabled.shape, given[0], ELEMENTS[name])
                return interpreter._interpreter.store(pointer.handle.data, data, enabled)
        return original(pointer, value, mask, *rest, **options)

    return store
