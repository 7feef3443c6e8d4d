"""Converts between Triton tensors and NumPy arrays, for the types that behave alike in both."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from ..lockstep import programs
from ..tensors import tensor_of

INTEGERS = {"int32": np.int32, "int64": np.int64}
ELEMENTS = INTEGERS | {"fp32": np.float32, "fp16": np.float16, "bf16": np.uint16}
_numpy_types: dict[str, Any] = {}


def cached_numpy_dtype(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the interpreter's Triton-to-NumPy dtype lookup with a cache."""

    def numpy_type(dtype: Any) -> Any:
        scalar = dtype.scalar
        if scalar.name not in _numpy_types:
            _numpy_types[scalar.name] = original(scalar)
        return _numpy_types[scalar.name]

    return numpy_type


def integer_data(value: Any) -> tuple[Any, bool] | None:
    """Return (NumPy data, is_block) for an int32 or int64 Triton tensor, or else None.

    `is_block` is False for a Triton scalar. A Python int or constexpr that fits in int32 is
    accepted too, as an int32 scalar.
    """
    if type(value) is tl.tensor:
        data = value.handle.data
        exact = data.dtype.type is INTEGERS.get(value.dtype.name)
        return (data, value.type.is_block()) if exact and data.ndim else None
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is int and -(2**31) <= value < 2**31:
        return np.array([value], np.int32), False
    return None


def data_if_type(value: Any, name: str, kind: Any) -> tuple[Any, bool] | None:
    """Return (NumPy data, is_block) if `value` is a Triton tensor of the given type, else None.

    `name` is the name of the Triton dtype, and `kind` is the NumPy type that the data must have.
    `is_block` is False for a Triton scalar.
    """
    if type(value) is not tl.tensor or value.dtype.name != name:
        return None
    data = value.handle.data
    return (data, value.type.is_block()) if data.dtype.type is kind and data.ndim else None


def literal(value: Any, kind: Any) -> Any:
    """Return a constant from a Triton kernel as a one-element NumPy array of type `kind`.

    Only -inf and numbers of magnitude up to 2048, except -0.0, are converted, and a float only to a
    float type. For bfloat16, only zero is converted. Return None for any other value, which
    Triton's interpreter must then convert.
    """
    value = value.value if type(value) is tl.constexpr else value
    is_float = type(value) is float and issubclass(kind, np.floating)
    if kind is np.uint16:  # The interpreter stores bfloat16 as uint16.
        is_zero = type(value) in (int, float) and str(value) in ("0", "0.0")
        return np.zeros(1, kind) if is_zero else None
    is_small = (is_float or type(value) is int) and (abs(value) <= 2048 or value == -np.inf)
    return np.array([value], kind) if is_small and (value or str(value)[0] != "-") else None


def filled(shape: tuple[int, ...], values: Any, kind: Any) -> Any:
    """Return a new array of the NumPy type `kind` that holds `values` broadcast to `shape`.

    While many programs run in one vectorized pass, the array is in Fortran order, which keeps each
    program's data contiguous.
    """
    filled = np.empty(shape, kind, "F" if programs.is_on else "C")
    filled[...] = values
    return filled


def fast_argument_conversion(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the interpreter's conversion of kernel arguments with a cache of pointer types.

    The original parses the type's name again for every tensor argument.
    """
    pointer_types: dict[Any, Any] = {}

    def convert(argument: Any) -> Any:
        if not hasattr(argument, "data_ptr"):
            return original(argument)
        if argument.dtype not in pointer_types:
            pointer_types[argument.dtype] = original(argument).dtype
        address = np.array([argument.data_ptr()], np.uint64)
        return tensor_of(address, pointer_types[argument.dtype], False)

    return convert
