"""The bare forms of Triton's values, and the way to the interpreter's tensors and back."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ..tensors import tensor_of

TRITON_TYPES: dict[Any, Any] = {
    np.int32: tl.int32,
    np.int64: tl.int64,
    np.uint64: tl.uint64,
    np.float32: tl.float32,
    np.bool_: tl.int1,
}
NUMPY_TYPES: dict[str, Any] = {dtype.name: kind for kind, dtype in TRITON_TYPES.items()}
LOWEST_ADDRESS = 8  # NumPy makes no array at address 0.
_ADDRESS_BITS = 57


class Element(NamedTuple):
    """What a pointer points at."""

    kind: Any
    size: int
    pointer_type: Any
    memory: Any
    """Every address from the lowest on, as one array."""


def _element(kind: Any, dtype: Any) -> Element:
    form = np.dtype(kind)
    interface = {
        "version": 3,
        "data": (LOWEST_ADDRESS, False),
        "shape": ((1 << _ADDRESS_BITS) // form.itemsize,),
        "typestr": form.str,
    }
    memory = np.asarray(SimpleNamespace(__array_interface__=interface))
    return Element(kind, form.itemsize, tl.pointer_type(dtype), memory)


ELEMENTS = {dtype.name: _element(kind, dtype) for kind, dtype in TRITON_TYPES.items()}


class Pointer(NamedTuple):
    """An aligned address. A block of pointers has `lanes`, which count elements from it."""

    element: Element
    address: int
    lanes: Any = None


new_pointer = functools.partial(tuple.__new__, Pointer)
"""From all three fields, without a call of Python's."""
_BARE_CLASSES = frozenset((*TRITON_TYPES, np.ndarray, Pointer))


def boxed(value: Any) -> Any:
    """As the interpreter holds it."""
    kind = type(value)
    if kind in TRITON_TYPES:
        return tensor_of(np.array([value]), TRITON_TYPES[kind], False)
    if kind is np.ndarray:
        return tensor_of(value, TRITON_TYPES[value.dtype.type], True)
    if kind is Pointer:
        addresses = np.array([value.address % 2**64], np.uint64)
        if value.lanes is not None:
            addresses = addresses + value.lanes.astype(np.uint64) * np.uint64(value.element.size)
        return tensor_of(addresses, value.element.pointer_type, value.lanes is not None)
    return kind(map(boxed, value)) if kind in (tuple, list) else value


def bare(value: Any) -> Any:
    """The reverse of `boxed`, where there is a bare form."""
    if type(value) is not tl.tensor:
        return tuple(map(bare, value)) if type(value) is tuple else value
    data, dtype = getattr(value.handle, "data", None), value.dtype
    if data is None or data.ndim != 1:
        return value
    if data.dtype.type is NUMPY_TYPES.get(dtype.name):
        return data if value.type.is_block() else data[0]
    if dtype.is_ptr() and not value.type.is_block():
        return pointer_to(data.item(), dtype) or value
    return value


def pointer_to(address: int, pointer_type: Any) -> Pointer | None:
    element = ELEMENTS.get(pointer_type.element_ty.name)
    if element and pointer_type.name == element.pointer_type.name and not address % element.size:
        return Pointer(element, address)
    return None


def interpreted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return bare(function(*map(boxed, args), **{name: boxed(v) for name, v in kwargs.items()}))


def kind_of(value: Any) -> Any:
    """A bare value's type of NumPy's, `int` for a literal that fits 32 bits, or else its class."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.type
    return None if kind is int and not -(2**31) <= value < 2**31 else kind


def assigned(value: Any) -> Any:
    """The interpreter makes a tensor of a number that is given a name."""
    if (kind := type(value)) in _BARE_CLASSES:
        return value
    if kind is bool:
        return np.bool_(value)
    if kind is int and -(2**31) <= value < 2**31:
        return np.int32(value)
    if kind is float and value in (0, np.inf, -np.inf):
        return np.float32(value or 0)
    if kind is int or kind is float or kind is tl.constexpr:
        return bare(interpreter.interpreter_semantic.to_tensor(value, False))
    return value


def tested(value: Any) -> Any:
    """In a form whose truth is the interpreter's."""
    return boxed(value) if type(value) in (np.ndarray, Pointer) else value
