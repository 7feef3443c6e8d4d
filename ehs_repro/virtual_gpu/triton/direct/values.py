"""The values of a Triton kernel that runs directly on NumPy, and conversions to and from Triton.

A Triton scalar is a NumPy scalar here, a 1-D Triton tensor (a "block") is an array, and a pointer
is a `Pointer`.
"""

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
LOWEST_ADDRESS = 8  # NumPy cannot create an array at address 0.
_ADDRESS_BITS = 57


class Element(NamedTuple):
    """A pointer's element type: its NumPy type, its size in bytes and Triton's pointer type."""

    kind: Any
    size: int
    pointer_type: Any
    memory: Any
    """An array of this type that spans the whole address space, starting at `LOWEST_ADDRESS`."""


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
    """A pointer, or a 1-D tensor of pointers, in a Triton kernel that runs on NumPy values.

    `address` is a multiple of the element size. `offsets` is None for a single pointer. Otherwise
    it holds each pointer's distance from `address`, in elements.
    """

    element: Element
    address: int
    offsets: Any = None


new_pointer = functools.partial(tuple.__new__, Pointer)
"""Builds a Pointer from a tuple of all three fields, skipping the slower Python constructor."""
_DIRECT_CLASSES = frozenset((*TRITON_TYPES, np.ndarray, Pointer))


def to_triton(value: Any) -> Any:
    """Convert a NumPy value or Pointer to a Triton tensor. Return other values unchanged.

    Tuples and lists are converted element by element.
    """
    kind = type(value)
    if kind in TRITON_TYPES:
        return tensor_of(np.array([value]), TRITON_TYPES[kind], False)
    if kind is np.ndarray:
        return tensor_of(value, TRITON_TYPES[value.dtype.type], True)
    if kind is Pointer:
        addresses = np.array([value.address % 2**64], np.uint64)
        if value.offsets is not None:
            addresses = addresses + value.offsets.astype(np.uint64) * np.uint64(value.element.size)
        return tensor_of(addresses, value.element.pointer_type, value.offsets is not None)
    return kind(map(to_triton, value)) if kind in (tuple, list) else value


def to_numpy(value: Any) -> Any:
    """Convert a Triton tensor to a NumPy value or Pointer if possible, or else return it as is."""
    if type(value) is not tl.tensor:
        return tuple(map(to_numpy, value)) if type(value) is tuple else value
    data, dtype = getattr(value.handle, "data", None), value.dtype
    if data is None or data.ndim != 1:
        return value
    if data.dtype.type is NUMPY_TYPES.get(dtype.name):
        return data if value.type.is_block() else data[0]
    if dtype.is_ptr() and not value.type.is_block():
        return pointer_to(data.item(), dtype) or value
    return value


def pointer_to(address: int, pointer_type: Any) -> Pointer | None:
    """Return a `Pointer`, the NumPy form of a Triton pointer of type `pointer_type` to `address`.

    Return None unless `pointer_type` equals `tl.pointer_type(T)` for T = int32, int64, uint64,
    float32 or bool, and the address is a multiple of the element size.
    """
    element = ELEMENTS.get(pointer_type.element_ty.name)
    if element and pointer_type.name == element.pointer_type.name and not address % element.size:
        return Pointer(element, address)
    return None


def call_interpreter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Convert NumPy arguments to Triton tensors, call `function`, and convert its result back."""
    return to_numpy(
        function(*map(to_triton, args), **{name: to_triton(v) for name, v in kwargs.items()})
    )


def kind_of(value: Any) -> Any:
    """Return the type that decides which NumPy implementation of an operation handles `value`.

    That is the element type for an array, None for a Python int that does not fit int32, and the
    value's class otherwise.
    """
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.type
    return None if kind is int and not -(2**31) <= value < 2**31 else kind


def as_assigned(value: Any) -> Any:
    """Return the value that a variable holds after `value` is assigned to it in a kernel.

    The interpreter turns an assigned Python number into a tensor, so here it becomes a NumPy scalar
    of the same type.
    """
    if (kind := type(value)) in _DIRECT_CLASSES:
        return value
    if kind is bool:
        return np.bool_(value)
    if kind is int and -(2**31) <= value < 2**31:
        return np.int32(value)
    if kind is float and value in (0, np.inf, -np.inf):
        return np.float32(value or 0)
    if kind is int or kind is float or kind is tl.constexpr:
        return to_numpy(interpreter.interpreter_semantic.to_tensor(value, False))
    return value


def as_condition(value: Any) -> Any:
    """Prepare `value` to be the condition of an `if` or `while` in a kernel that runs on NumPy.

    An array or Pointer is converted to a Triton tensor, so that Triton's rule for its truth value
    applies, and not NumPy's or Python's. Any other value is returned unchanged.
    """
    return to_triton(value) if type(value) in (np.ndarray, Pointer) else value
