"""Triton's tensors to NumPy's arrays and back, for the types on which the two agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from ..lockstep import programs
from ..tensors import tensor_of

INTEGERS = {"int32": np.int32, "int64": np.int64}
ELEMENTS = INTEGERS | {"fp32": np.float32, "fp16": np.float16, "bf16": np.uint16}
_numpy_types: dict[str, Any] = {}


def remembering(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def numpy_type(dtype: Any) -> Any:
        scalar = dtype.scalar
        if scalar.name not in _numpy_types:
            _numpy_types[scalar.name] = usual(scalar)
        return _numpy_types[scalar.name]

    return numpy_type


def integer(value: Any) -> tuple[Any, bool] | None:
    """Its data, and whether it is a block. A literal is an int32, the narrowest type here."""
    if type(value) is tl.tensor:
        data = value.handle.data
        exact = data.dtype.type is INTEGERS.get(value.dtype.name)
        return (data, value.type.is_block()) if exact and data.ndim else None
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is int and -(2**31) <= value < 2**31:
        return np.array([value], np.int32), False
    return None


def exactly(value: Any, name: str, kind: Any) -> tuple[Any, bool] | None:
    if type(value) is not tl.tensor or value.dtype.name != name:
        return None
    data = value.handle.data
    return (data, value.type.is_block()) if data.dtype.type is kind and data.ndim else None


def literal(value: Any, kind: Any) -> Any:
    """As an element of this type, if it is a number that needs no thought."""
    value = value.value if type(value) is tl.constexpr else value
    is_float = type(value) is float and issubclass(kind, np.floating)
    if kind is np.uint16:  # The bits of a bfloat16.
        is_zero = type(value) in (int, float) and str(value) in ("0", "0.0")
        return np.zeros(1, kind) if is_zero else None
    is_small = (is_float or type(value) is int) and (abs(value) <= 2048 or value == -np.inf)
    return np.array([value], kind) if is_small and (value or str(value)[0] != "-") else None


def filled(shape: tuple[int, ...], values: Any, kind: Any) -> Any:
    filled = np.empty(shape, kind, "F" if programs.is_on else "C")
    filled[...] = values
    return filled


def converting(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Kernel arguments: the interpreter parses a type's name anew for each."""
    pointer_types: dict[Any, Any] = {}

    def convert(argument: Any) -> Any:
        if not hasattr(argument, "data_ptr"):
            return usual(argument)
        if argument.dtype not in pointer_types:
            pointer_types[argument.dtype] = usual(argument).dtype
        address = np.array([argument.data_ptr()], np.uint64)
        return tensor_of(address, pointer_types[argument.dtype], False)

    return convert
