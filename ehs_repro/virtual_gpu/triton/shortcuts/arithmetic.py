"""Faster versions of Triton's interpreted operators, indexing, casts, where, arange and Philox.

Each `fast_*` function takes the interpreter's original function and returns a replacement, which
calls the original for any arguments that it does not handle.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from ..lockstep import programs
from ..narrow_floats import narrowed, widened
from ..tensors import tensor_of
from .values import ELEMENTS, INTEGERS, data_if_type, integer_data, literal

OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    # Triton's integer division rounds towards zero.
    "floordiv": lambda x, y, order: (x - np.fmod(x, y, order=order)) // y,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_FLOAT_OPERATORS = (np.add, np.subtract, np.multiply, np.divide)
_MASK_OPERATORS = (np.bitwise_and, np.bitwise_or)
_SCALARS = {"b1": tl.int1, "i4": tl.int32, "i8": tl.int64, "f4": tl.float32}


def _operands(function: Any, tensor: Any, other: Any) -> Any:
    """Unwrap the two operands of a Triton operator, so that the NumPy `function` can compute it.

    Return one (NumPy data, is_block) pair for `tensor` and one for `other`. `is_block` is False for
    a Triton scalar or a Python number. At least one pair is None, so that the interpreter must run,
    unless the operands are int32 or int64 values (except for `/`), booleans (for `&` and `|`) or
    float32 values (for `+`, `-`, `*` and `/`).
    """
    name = tensor.dtype.name
    if name in INTEGERS and function is not np.divide:
        return integer_data(tensor), integer_data(other)
    if name == "int1" and function in _MASK_OPERATORS:
        return data_if_type(tensor, name, np.bool_), data_if_type(other, name, np.bool_)
    if name == "fp32" and function in _FLOAT_OPERATORS:
        if (number := literal(other, np.float32)) is not None:
            return data_if_type(tensor, name, np.float32), (number, False)
        return data_if_type(tensor, name, np.float32), data_if_type(other, name, np.float32)
    return None, None


def fast_operator(
    function: Any, reflected: bool, original: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a faster replacement for `original`, an operator method of `tl.tensor` like `__add__`.

    The replacement applies the NumPy `function` directly to int32, int64, float32 and boolean
    operands, and adds or subtracts a pointer's integer offsets. For any other operands it calls
    `original`. Set `reflected` for a method such as `__radd__`, where the tensor is the right-hand
    operand.
    """

    def operate(tensor: Any, other: Any, **options: Any) -> Any:
        left, right = _operands(function, tensor, other)
        if left and right:
            first, second = (right, left) if reflected else (left, right)
            data = function(first[0], second[0], order=programs.order)
            return tensor_of(data, _SCALARS[data.dtype.str[1:]], left[1] or right[1])
        moves = function is np.add or (function is np.subtract and not reflected)
        if moves and tensor.dtype.is_ptr() and (right := integer_data(other)):
            offsets = right[0] if function is np.add else -right[0]
            step = max(tensor.dtype.element_ty.primitive_bitwidth // 8, 1)
            in_bytes = offsets.astype(np.uint64) * np.uint64(step)
            data = np.add(tensor.handle.data, in_bytes, order=programs.order)
            return tensor_of(data, tensor.dtype, tensor.type.is_block() or right[1])
        return original(tensor, other, **options)

    return operate


def fast_getitem(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster `tl.tensor.__getitem__` for indices that only add axes, as in `x[:, None]`.

    Any other index is passed to `original`.
    """

    def index(tensor: Any, axes: Any, **options: Any) -> Any:
        data = tensor.handle.data
        is_plain = type(axes) is tuple and all(
            axis is None or (type(axis) is slice and axis == slice(None)) for axis in axes
        )
        rank = data.ndim - 1 if programs.is_on else data.ndim * tensor.type.is_block()
        if is_plain and rank and len(axes) - axes.count(None) == rank:
            return tensor_of(data[axes], tensor.dtype, not programs.is_on)
        return original(tensor, axes, **options)

    return index


def converted(value: Any, dtype: Any) -> Any:
    """Return the Triton tensor `value` cast to `dtype`, or None if the interpreter must cast it.

    This handles casts among float32, float16 and bfloat16, and from int32 or int64 to int32, int64
    or float32.
    """
    if type(value) is not tl.tensor or type(dtype) is not tl.dtype:
        return None
    source, destination = value.dtype.name, dtype.name
    given = (
        destination in ELEMENTS
        and source in ELEMENTS
        and data_if_type(value, source, ELEMENTS[source])
    )
    if not given:
        return None
    if source == destination:
        return value
    if source in INTEGERS:
        is_exact = destination in INTEGERS or destination == "fp32"
        return (
            tensor_of(given[0].astype(ELEMENTS[destination]), dtype, given[1]) if is_exact else None
        )
    if destination in INTEGERS:
        return None
    wide = widened(value.handle).data.astype(np.float32)
    data = (
        narrowed(wide, dtype).data if destination == "bf16" else wide.astype(ELEMENTS[destination])
    )
    return tensor_of(data, dtype, given[1])


def fast_cast(original: Callable[..., Any]) -> Callable[..., Any]:
    def to(tensor: Any, *arguments: Any, **options: Any) -> Any:
        result = converted(tensor, arguments[0]) if len(arguments) == 1 and not options else None
        return original(tensor, *arguments, **options) if result is None else result

    return to


def fast_where(original: Callable[..., Any]) -> Callable[..., Any]:
    def where(condition: Any, x: Any, y: Any, **options: Any) -> Any:
        if (chosen := data_if_type(condition, "int1", np.bool_)) and type(x) is tl.tensor:
            left, right = _operands(np.add, x, y)
            if left and right:
                data = np.where(chosen[0], left[0], right[0])
                if all(part[0].ndim == data.ndim or not part[1] for part in (chosen, left, right)):
                    is_block = chosen[1] or left[1] or right[1]
                    return tensor_of(data, _SCALARS[data.dtype.str[1:]], is_block)
        return original(condition, x, y, **options)

    return where


def fast_arange(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `tl.arange` that caches `original`'s result for each pair of constant bounds."""
    known: dict[tuple[int, int], Any] = {}

    def arange(start: Any, end: Any, **options: Any) -> Any:
        ends = getattr(start, "value", start), getattr(end, "value", end)
        if programs.is_on or type(ends[0]) is not int or type(ends[1]) is not int:
            return original(start, end, **options)
        if ends not in known:
            known[ends] = original(start, end, **options).handle.data
        return tensor_of(known[ends].copy(), tl.int32, True)

    return arange


def philox_rounds(words: Sequence[Any], rounds: int) -> tuple[Any, ...]:
    """Run `rounds` rounds of Philox 4x32, and return the four output words.

    `words` holds four counters and two keys. Each is a 32-bit value in a type that can hold 64
    bits.
    """
    a, b, c, d, low_key, high_key = words
    for turn in range(rounds):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((right >> 32) ^ b ^ (low_key + turn * 0x9E3779B9)) & 0xFFFFFFFF
        c = ((left >> 32) ^ d ^ (high_key + turn * 0xBB67AE85)) & 0xFFFFFFFF
        b, d = right & 0xFFFFFFFF, left & 0xFFFFFFFF
    return a, b, c, d


def fast_philox(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster `philox_impl`, Triton's random number generator, that computes in NumPy.

    Triton's `original` takes about a hundred interpreted operations for each number that a sampler
    draws. It is still used for inputs that are not uint32 tensors.
    """

    def philox(*arguments: Any) -> Any:
        *words, rounds = arguments
        if not all(type(word) is tl.tensor and word.dtype == tl.uint32 for word in words):
            return original(*arguments)
        wide = np.broadcast_arrays(*(word.handle.data.astype(np.uint64) for word in words))
        a, b, c, d = philox_rounds(wide, int(getattr(rounds, "value", rounds)))
        is_block = any(word.type.is_block() for word in words)
        return tuple(tensor_of(x.astype(np.uint32), tl.uint32, is_block) for x in (a, b, c, d))

    return philox
