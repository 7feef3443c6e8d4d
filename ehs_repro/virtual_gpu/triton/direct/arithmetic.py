"""Operators, casts and reductions of bare values, where NumPy and Triton agree on them."""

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
    assigned,
    boxed,
    interpreted,
    kind_of,
    new_pointer,
    pointer_to,
)

_WHOLE = (np.int32, np.int64)
_INTEGERS = {*itertools.product((*_WHOLE, int), repeat=2)} - {(int, int)}
_NUMBERS = _INTEGERS | {(np.float32, np.float32)}
_MASKS = {(np.bool_, np.bool_)}
_LITERALS = (int, float, bool, str, type(None))
_PHILOX_ROUNDS = 10
_BELOW_ONE_IN_2_TO_THE_31 = np.nextafter(np.float32(2**-31), np.float32(0))
Rule = Callable[[Any, Any], Any]


def _quotient(left: Any, right: Any) -> Any:
    """Towards zero."""
    return (left - np.fmod(left, right)) // right


def _moved(pointer: Pointer, by: Any) -> Pointer:
    element, address, lanes = pointer
    if type(by) is not np.ndarray:
        return new_pointer((element, address + int(by) * element.size, lanes))
    lanes = by if lanes is None else np.add(lanes, by, dtype=np.int64)
    return new_pointer((element, address, lanes))


def _moved_back(pointer: Pointer, by: Any) -> Pointer:
    return _moved(pointer, -assigned(by))


def _operator(usual: Rule, pairs: set[Any], rule: Rule | None = None) -> Rule:
    """`rule` is NumPy's way to it, where that is not the operator itself."""
    rules = dict.fromkeys(pairs, rule or usual)
    rules |= dict.fromkeys(itertools.product(_LITERALS, repeat=2), usual)
    if usual is operator.add:
        rules |= {(Pointer, kind): _moved for kind in (*_WHOLE, int)}
    elif usual is operator.sub:
        rules |= {(Pointer, kind): _moved_back for kind in (*_WHOLE, int)}
    elif usual in (operator.eq, operator.ne):
        rules[np.float32, float] = lambda x, y: interpreted(usual, x, y) if y else usual(x, y)

    of_scalars = {pair: rule for pair, rule in rules.items() if int not in pair}

    def operate(left: Any, right: Any) -> Any:
        # `kind_of`, written out, as this is the most frequent call of all.
        first, second = type(left), type(right)
        if rule := of_scalars.get((first, second)):
            return rule(left, right)
        if first is np.ndarray:
            first = left.dtype.type
        elif first is int and not -(2**31) <= left < 2**31:
            return interpreted(usual, left, right)
        if second is np.ndarray:
            second = right.dtype.type
        elif second is int and not -(2**31) <= right < 2**31:
            return interpreted(usual, left, right)
        if rule := rules.get((first, second)):
            return rule(left, right)
        return interpreted(usual, left, right)

    return operate


OPERATORS: dict[str, Rule] = {
    "Add": _operator(operator.add, _NUMBERS | {(kind, np.bool_) for kind in _WHOLE}),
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
"""By the name of Python's syntax for each."""


def _converted(value: Any, dtype: Any) -> Any:
    source = kind_of(value)
    if type(dtype) is tl.pointer_type and type(value) in (np.int64, np.uint64):
        return pointer_to(int(value), dtype)
    if type(dtype) is tl.dtype and (target := NUMPY_TYPES.get(dtype.name)):
        if source is target:
            return value
        if source in (*_WHOLE, np.bool_) and target in _WHOLE:
            return value.astype(target) if type(value) is np.ndarray else target(value)
    return None


def to(value: Any, *args: Any, **options: Any) -> Any:
    result = _converted(value, *args) if len(args) == 1 and not options else None
    return interpreted(boxed(value).to, *args, **options) if result is None else result


def _where(condition: Any, x: Any, y: Any) -> Any:
    x, y = assigned(x), assigned(y)
    if type(condition) is np.bool_ and type(x) is type(y) and (type(x), type(y)) in _NUMBERS:
        return x if condition else y
    if kind_of(condition) is np.bool_ and (kind_of(x), kind_of(y)) in _NUMBERS:
        return np.where(condition, x, y)[()]
    return None


def _of_two_integers(function: Rule) -> Rule:
    return lambda x, y: function(x, y) if (kind_of(x), kind_of(y)) in _INTEGERS else None


def _extreme(find: Callable[[Any], Any]) -> Callable[..., Any]:
    def reduce(block: Any, axis: Any = None, return_indices: Any = False) -> Any:
        is_plain = type(block) is np.ndarray and (kind_of(block),) * 2 in _NUMBERS
        if not (is_plain and (axis == 0 or (axis is None and not return_indices))):
            return None
        value = block[index := find(block)]
        if value != value:  # What a NaN does depends on the release of Triton.
            return None
        return (value, np.int32(index)) if return_indices else value

    return reduce


_highest, _lowest = _extreme(np.ndarray.argmax), _extreme(np.ndarray.argmin)


def _argmax(block: Any, axis: Any) -> Any:
    return (found := _highest(block, axis, True)) and found[1]


@functools.cache
def _lanes(start: int, end: int) -> Any:
    """Shared, as no rule changes an array in place."""
    if not (0 <= start < end <= min(start + 2**20, 2**31 - 1) and (end - start).bit_count() == 1):
        return None
    lanes = np.arange(start, end, dtype=np.int32)
    lanes.flags.writeable = False
    return lanes


def _arange(start: Any, end: Any) -> Any:
    return _lanes(start, end) if type(start) is type(end) is int else None


def _full(shape: Any, value: Any, dtype: Any) -> Any:
    return _converted(assigned(value), dtype) if shape == () and kind_of(value) is int else None


def _rand(seed: Any, offset: Any) -> Any:
    if type(seed) not in _WHOLE or type(offset) not in _WHOLE or not 0 <= offset < 2**31:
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
"""By name in Triton's language. Each gives None for arguments that it has no rule for."""
