"""Loads and stores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ..tensors import tensor_of
from .arithmetic import converted
from .values import ELEMENTS, INTEGERS, exactly, filled, integer, literal


def _plain_mask(pointer: Any, mask: Any) -> Any:
    """None unless this is an access to plain numbers whose mask does not widen it."""
    if not (type(pointer) is tl.tensor and pointer.dtype.is_ptr()):
        return None
    if (addresses := getattr(pointer.handle, "data", None)) is None:  # A block pointer.
        return None
    if getattr(pointer.dtype.element_ty, "name", "") not in ELEMENTS or not addresses.ndim:
        return None
    if mask is None:
        return np.ones(addresses.shape, bool)
    given = exactly(mask, "int1", np.bool_)
    if not given or given[1] > pointer.type.is_block() or given[0].ndim > addresses.ndim:
        return None
    sizes = zip(given[0].shape[::-1], addresses.shape[::-1], strict=False)
    if any(size not in (1, whole) for size, whole in sizes):
        return None
    return filled(addresses.shape, given[0], bool)


def loading(usual: Callable[..., Any]) -> Callable[..., Any]:
    def load(pointer: Any, mask: Any = None, other: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _plain_mask(pointer, mask)) is not None and (
            other is None or mask is not None
        ):
            element = pointer.dtype.element_ty
            kind = ELEMENTS[element.name]
            if (value := 0 if other is None else literal(other, kind)) is not None:
                fill = filled(enabled.shape, value, kind)
                data = interpreter._interpreter.load(pointer.handle.data, enabled, fill, fill.dtype)
                return tensor_of(data, element, pointer.type.is_block())
        return usual(pointer, mask, other, *rest, **options)

    return load


def storing(usual: Callable[..., Any]) -> Callable[..., Any]:
    def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _plain_mask(pointer, mask)) is not None:
            element = pointer.dtype.element_ty
            name = element.name
            if name in INTEGERS:
                given = integer(value)
            else:
                given = exactly(converted(value, element), name, ELEMENTS[name])
            if given and given[0].shape in ((1,), enabled.shape):
                data = filled(enabled.shape, given[0], ELEMENTS[name])
                return interpreter._interpreter.store(pointer.handle.data, data, enabled)
        return usual(pointer, value, mask, *rest, **options)

    return store
