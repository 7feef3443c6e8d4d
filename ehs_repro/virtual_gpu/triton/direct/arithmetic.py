"""NumPy implementations of Triton's operators, casts and reductions, for the direct path.

The direct path runs a kernel on NumPy values instead of Triton tensors. Only the operand types for
which NumPy gives Triton's result are handled here. Others fall back to Triton's interpreter.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from ..shortcuts.arithmetic import philox_rounds
from .values import (
    NUMPY_TYPES,
    Pointer,
    as_assigned,
    call_interpreter,
    kind_of,
    new_pointer,
    pointer_to,
    to_triton,
)

_INT_TYPES = (np.int32, np.int64)
_INTEGERS = {*itertools.product((*_INT_TYPES, int), repeat=2)} - {(int, int)}
_NUMBERS = _INTEGERS | {(np.float32, np.float32)}
_MASKS = {(np.bool_, np.bool_)}
_LITERALS = (int, float, bool, str, type(None))
_PHILOX_ROUNDS = 10
_BELOW_ONE_IN_2_TO_THE_31 = np.nextafter(np.float32(2**-31), np.float32(0))
Rule = Callable[[Any, Any], Any]


def _quotient(left: Any, right: Any) -> Any:
    """Divide integers, rounding towards zero as Triton does."""
    return (left - np.fmod(left, right)) // right


def _moved(pointer: Pointer, by: Any) -> Pointer:
    """Return `pointer` advanced by `by` elements, where `by` is a scalar or a 1-D array."""
    element, address, offsets = pointer
    if type(by) is not np.ndarray:
        return new_pointer((element, address + int(by) * element.size, offsets))
    offsets = by if offsets is None else np.add(offsets, by, dtype=np.int64)
    return new_pointer((element, address, offsets))


def _moved_back(pointer: Pointer, by: Any) -> Pointer:
    return _moved(pointer, -as_assigned(by))


def _operator(python_operator: Rule, pairs: set[Any], rule: Rule | None = None) -> Rule:
    """Return a function that applies a Triton binary operator to NumPy values.

    `python_operator` is the function from the `operator` module, and `pairs` holds the (left type,
    right type) pairs that NumPy can compute. If given, the function `rule` computes those pairs in
    place of `python_operator`. That is needed where Python's result differs from Triton's, as for
    the division of negative integers. Python literals and pointer arithmetic are also handled here,
    and other operands fall back to Triton's interpreter.
    """
    rules = dict.fromkeys(pairs, rule or python_operator)
    rules |= dict.fromkeys(itertools.product(_LITERALS, repeat=2), python_operator)
    if python_operator is operator.add:
        rules |= {(Pointer, kind): _moved for kind in (*_INT_TYPES, int)}
    elif python_operator is operator.sub:
        rules |= {(Pointer, kind): _moved_back for kind in (*_INT_TYPES, int)}
    elif python_operator in (operator.eq, operator.ne):
        rules[np.float32, float] = lambda x, y: (
            call_interpreter(python_operator, x, y) if y else python_operator(x, y)
        )

    of_scalars = {pair: rule for pair, rule in rules.items() if int not in pair}

    def operate(left: Any, right: Any) -> Any:
        # `kind_of` is inlined here, because this is the most frequently called function.
        first, second = type(left), type(right)
        if rule := of_scalars.get((first, second)):
            return rule(left, right)
        if first is np.ndarray:
            first = left.dtype.type
        elif first is int and not -(2**31) <= left < 2**31:
            return call_interpreter(python_operator, left, right)
        if second is np.ndarray:
            second = right.dtype.type
        elif second is int and not -(2**31) <= right < 2**31:
            return call_interpreter(python_operator, left, right)
        if rule := rules.get((first, second)):
            return rule(left, right)
        return call_interpreter(python_operator, left, right)

    return operate


OPERATORS: dict[str, Rule] = {
    "Add": _operator(operator.add, _NUMBERS | {(kind, np.bool_) for kind in _INT_TYPES}),
    "Sub": _operator(operator.sub, _NUMBERS),
    "Mult": _operator(operator.mul, _NUMBERS),
    "Div": _operator(operator.truediv, _NUMBERS - _INTEGERS),
    "FloorDiv": _operator(operator.floordiv, _INTEGERS, _quotient),
    "Mod": _operator(operator.mod, _INTEGERS, np.fmod),
    "BitAnd": _operator(operator.and_, _INTEGERS | _MASKS),
    "BitOr": _operator(operator.or_, _INTEGERS | _MASKS),
    "BitXor": _operator(operator.xor, _INTEGERS | _MASKS),
    "LShift": _operator(operator.lshift, set()),
    "RShift": _operator(operator.rshift, set()),
    "Lt": _operator(operator.lt, _NUMBERS),
    "LtE": _operator(operator.le, _NUMBERS),
    "Gt": _operator(operator.gt, _NUMBERS),
    "GtE": _operator(operator.ge, _NUMBERS),
    "Eq": _operator(operator.eq, _NUMBERS),
    "NotEq": _operator(operator.ne, _NUMBERS),
}
"""The binary operators, keyed by the name of their `ast` node class."""


def _converted(value: Any, dtype: Any) -> Any:
    """Return the NumPy `value` cast to the Triton type `dtype`.

    This handles casts from int32, int64 or bool to int32 or int64, from a 64-bit integer scalar to
    a pointer, and casts that change nothing. Return None for any other cast, which Triton's
    interpreter must then do.
    """
    source = kind_of(value)
    if type(dtype) is tl.pointer_type and type(value) in (np.int64, np.uint64):
        return pointer_to(int(value), dtype)
    if type(dtype) is tl.dtype and (destination := NUMPY_TYPES.get(dtype.name)):
        if source is destination:
            return value
        if source in (*_INT_TYPES, np.bool_) and destination in _INT_TYPES:
            return value.astype(destination) if type(value) is np.ndarray else destination(value)
    return None


def to(value: Any, *args: Any, **options: Any) -> Any:
    """Implement `tensor.to(...)` for a NumPy value."""
    result = _converted(value, *args) if len(args) == 1 and not options else None
    return call_interpreter(to_triton(value).to, *args, **options) if result is None else result


def _where(condition: Any, x: Any, y: Any) -> Any:
    x, y = as_assigned(x), as_assigned(y)
    if type(condition) is np.bool_ and type(x) is type(y) and (type(x), type(y)) in _NUMBERS:
        return x if condition else y
    if kind_of(condition) is np.bool_ and (kind_of(x), kind_of(y)) in _NUMBERS:
        return np.where(condition, x, y)[()]
    return None


def _of_two_integers(function: Rule) -> Rule:
    return lambda x, y: function(x, y) if (kind_of(x), kind_of(y)) in _INTEGERS else None


def _extreme(find: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a NumPy version of `tl.max` or `tl.min`, given `argmax` or `argmin` as `find`.

    The version handles 1-D arrays of int32, int64 or float32. For other inputs and for a NaN result
    it returns None, so that Triton's interpreter runs instead.
    """

    def reduce(block: Any, axis: Any = None, return_indices: Any = False) -> Any:
        is_plain = type(block) is np.ndarray and (kind_of(block),) * 2 in _NUMBERS
        if not (is_plain and (axis == 0 or (axis is None and not return_indices))):
            return None
        value = block[index := find(block)]
        # Leave NaN to the interpreter, because its handling depends on the Triton release.
        if value != value:
            return None
        return (value, np.int32(index)) if return_indices else value

    return reduce


_highest, _lowest = _extreme(np.ndarray.argmax), _extreme(np.ndarray.argmin)


def _argmax(block: Any, axis: Any) -> Any:
    return (found := _highest(block, axis, True)) and found[1]


@functools.cache
def _cached_arange(start: int, end: int) -> Any:
    """Return `tl.arange(start, end)` as a read-only NumPy array, or None if Triton would raise.

    The cached array can be shared, because kernels that run on NumPy never modify one in place.
    """
    if not (0 <= start < end <= min(start + 2**20, 2**31 - 1) and (end - start).bit_count() == 1):
        return None
    offsets = np.arange(start, end, dtype=np.int32)
    offsets.flags.writeable = False
    return offsets


def _arange(start: Any, end: Any) -> Any:
    return _cached_arange(start, end) if type(start) is type(end) is int else None


def _full(shape: Any, value: Any, dtype: Any) -> Any:
    return _converted(as_assigned(value), dtype) if shape == () and kind_of(value) is int else None


def _rand(seed: Any, offset: Any) -> Any:
    """Implement `tl.rand` for a scalar seed and offset. Return None for any other arguments."""
    if type(seed) not in _INT_TYPES or type(offset) not in _INT_TYPES or not 0 <= offset < 2**31:
        return None
    high_key, low_key = divmod(int(seed) % 2**64, 2**32)
    bits, *_ = philox_rounds((int(offset), 0, 0, 0, low_key, high_key), _PHILOX_ROUNDS)
    return np.float32(min(bits, 2**32 - 1 - bits)) * _BELOW_ONE_IN_2_TO_THE_31


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": _converted,
    "where": _where,
    "maximum": _of_two_integers(np.maximum),
    "minimum": _of_two_integers(np.minimum),
    "max": _highest,
    "min": _lowest,
    "argmax": _argmax,
    "arange": _arange,
    "full": _full,
    "rand": _rand,
    "zeros": lambda shape, dtype: _full(shape, 0, dtype),
    "multiple_of": lambda value, of: value if type(value) is Pointer and type(of) is int else None,
}
"""NumPy versions of `tl.*` functions, by name. Each may return None to use the interpreter."""
