"""Short cuts through the Triton interpreter for arithmetic, loads and stores.

vLLM's kernels are mostly such operations on a handful of elements, where the interpreter
spends its time on type checks. Signed integers, float32, masks and pointers go straight to
NumPy here; anything else takes the interpreter's own path. The tests compare the two.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import random
from triton.runtime import interpreter

from ..replacing import replace

_INTEGERS = {"int32": np.int32, "int64": np.int64}
_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda left, right: (left - np.fmod(left, right)) // right,  # Towards zero.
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
_OF_FLOATS = (np.add, np.subtract, np.multiply, np.divide)
_OF_MASKS = (np.bitwise_and, np.bitwise_or)
_ELEMENTS = _INTEGERS | {"fp32": np.float32, "fp16": np.float16}
_templates: dict[tuple[str, tuple[int, ...] | None], dict[str, Any]] = {}
_numpy_types: dict[str, Any] = {}


def _remembering(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def numpy_type(dtype: Any) -> Any:
        scalar = dtype.scalar
        if scalar.name not in _numpy_types:
            _numpy_types[scalar.name] = usual(scalar)
        return _numpy_types[scalar.name]

    return numpy_type


def _tensor(data: Any, scalar: Any, is_block: bool) -> Any:
    handle = object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, scalar, {}
    key = (scalar.name, data.shape if is_block else None)
    if key not in _templates:
        full_type = tl.block_type(scalar, list(data.shape)) if is_block else scalar
        _templates[key] = vars(tl.tensor(handle, full_type))
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(_templates[key], handle=handle)
    return tensor


def _integer(value: Any) -> tuple[Any, bool] | None:
    """Its data, and whether it is a block. A literal is an int32, the narrowest type here."""
    if type(value) is tl.tensor:
        data = value.handle.data
        exact = data.dtype.type is _INTEGERS.get(value.dtype.name)
        return (data, value.type.is_block()) if exact and data.ndim else None
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is int and -(2**31) <= value < 2**31:
        return np.array([value], np.int32), False
    return None


def _exactly(value: Any, name: str, kind: Any) -> tuple[Any, bool] | None:
    if type(value) is not tl.tensor or value.dtype.name != name:
        return None
    data = value.handle.data
    return (data, value.type.is_block()) if data.dtype.type is kind and data.ndim else None


def _literal(value: Any, kind: Any) -> Any:
    """As an element of this type, if it is a number that needs no thought."""
    value = value.value if type(value) is tl.constexpr else value
    is_float = type(value) is float and issubclass(kind, np.floating)
    is_small = (is_float or type(value) is int) and (abs(value) <= 2048 or value == -np.inf)
    return np.array([value], kind) if is_small and (value or str(value)[0] != "-") else None


def _operands(function: Any, tensor: Any, other: Any) -> Any:
    """Both as (data, is a block), if NumPy computes with them as Triton does."""
    name = tensor.dtype.name
    if name in _INTEGERS and function is not np.divide:
        return _integer(tensor), _integer(other)
    if name == "int1" and function in _OF_MASKS:
        return _exactly(tensor, name, np.bool_), _exactly(other, name, np.bool_)
    if name == "fp32" and function in _OF_FLOATS:
        if (number := _literal(other, np.float32)) is not None:
            return _exactly(tensor, name, np.float32), (number, False)
        return _exactly(tensor, name, np.float32), _exactly(other, name, np.float32)
    return None, None


_SCALARS = {"b1": tl.int1, "i4": tl.int32, "i8": tl.int64, "f4": tl.float32}


def _operator(function: Any, reflected: bool, usual: Callable[..., Any]) -> Callable[..., Any]:
    def operate(tensor: Any, other: Any, **options: Any) -> Any:
        left, right = _operands(function, tensor, other)
        if left and right:
            data = function(right[0], left[0]) if reflected else function(left[0], right[0])
            return _tensor(data, _SCALARS[data.dtype.str[1:]], left[1] or right[1])
        if function is np.add and tensor.dtype.is_ptr() and (right := _integer(other)):
            step = max(tensor.dtype.element_ty.primitive_bitwidth // 8, 1)
            data = tensor.handle.data + right[0].astype(np.uint64) * np.uint64(step)
            return _tensor(data, tensor.dtype, tensor.type.is_block() or right[1])
        return usual(tensor, other, **options)

    return operate


def _indexing(usual: Callable[..., Any]) -> Callable[..., Any]:
    def index(tensor: Any, axes: Any, **options: Any) -> Any:
        data = tensor.handle.data
        is_plain = type(axes) is tuple and all(
            axis is None or (type(axis) is slice and axis == slice(None)) for axis in axes
        )
        if is_plain and tensor.type.is_block() and len(axes) - axes.count(None) == data.ndim:
            return _tensor(data[axes], tensor.dtype, True)
        return usual(tensor, axes, **options)

    return index


def _plain_mask(pointer: Any, mask: Any) -> Any:
    """None unless this is an access to plain numbers whose mask does not widen it."""
    if not (type(pointer) is tl.tensor and pointer.dtype.is_ptr()):
        return None
    if (addresses := getattr(pointer.handle, "data", None)) is None:  # A block pointer.
        return None
    if getattr(pointer.dtype.element_ty, "name", "") not in _ELEMENTS or not addresses.ndim:
        return None
    if mask is None:
        return np.ones(addresses.shape, bool)
    given = _exactly(mask, "int1", np.bool_)
    if not given or given[1] > pointer.type.is_block() or given[0].ndim > addresses.ndim:
        return None
    sizes = zip(given[0].shape[::-1], addresses.shape[::-1], strict=False)
    if any(size not in (1, whole) for size, whole in sizes):
        return None
    return _filled(addresses.shape, given[0], bool)


def _filled(shape: tuple[int, ...], values: Any, kind: Any) -> Any:
    filled = np.empty(shape, kind)
    filled[...] = values
    return filled


def _loading(usual: Callable[..., Any]) -> Callable[..., Any]:
    def load(pointer: Any, mask: Any = None, other: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _plain_mask(pointer, mask)) is not None and (
            other is None or mask is not None
        ):
            element = pointer.dtype.element_ty
            kind = _ELEMENTS[element.name]
            if (value := 0 if other is None else _literal(other, kind)) is not None:
                fill = _filled(enabled.shape, value, kind)
                data = interpreter._interpreter.load(pointer.handle.data, enabled, fill, fill.dtype)
                return _tensor(data, element, pointer.type.is_block())
        return usual(pointer, mask, other, *rest, **options)

    return load


def _storing(usual: Callable[..., Any]) -> Callable[..., Any]:
    def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        if (enabled := _plain_mask(pointer, mask)) is not None:
            name = pointer.dtype.element_ty.name
            given = _integer(value) if name in _INTEGERS else _exactly(value, name, _ELEMENTS[name])
            if given and given[0].shape in ((1,), enabled.shape):
                data = _filled(enabled.shape, given[0], _ELEMENTS[name])
                return interpreter._interpreter.store(pointer.handle.data, data, enabled)
        return usual(pointer, value, mask, *rest, **options)

    return store


def _converting(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Kernel arguments: the interpreter parses a type's name anew for each."""
    pointer_types: dict[Any, Any] = {}

    def convert(argument: Any) -> Any:
        if type(argument) is int and (small := _integer(argument)) and argument != 1:
            return _tensor(small[0], tl.int32, False)
        if not hasattr(argument, "data_ptr"):
            return usual(argument)
        if argument.dtype not in pointer_types:
            pointer_types[argument.dtype] = usual(argument).dtype
        address = np.array([argument.data_ptr()], np.uint64)
        return _tensor(address, pointer_types[argument.dtype], False)

    return convert


def _random_bits(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Philox 4x32, which is a hundred operations for each number that a sampler draws."""

    def philox(*arguments: Any) -> Any:
        *words, rounds = arguments
        if not all(type(word) is tl.tensor and word.dtype == tl.uint32 for word in words):
            return usual(*arguments)
        wide = np.broadcast_arrays(*(word.handle.data.astype(np.uint64) for word in words))
        (a, b, c, d), (low_key, high_key) = wide[:4], wide[4:]
        for turn in range(int(getattr(rounds, "value", rounds))):
            left, right = a * 0xD2511F53, c * 0xCD9E8D57
            a = ((right >> 32) ^ b ^ (low_key + turn * 0x9E3779B9)) & 0xFFFFFFFF
            c = ((left >> 32) ^ d ^ (high_key + turn * 0xBB67AE85)) & 0xFFFFFFFF
            b, d = right & 0xFFFFFFFF, left & 0xFFFFFFFF
        is_block = any(word.type.is_block() for word in words)
        return tuple(_tensor(x.astype(np.uint32), tl.uint32, is_block) for x in (a, b, c, d))

    return philox


SHORTCUTS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *(
        (tl.tensor, f"__{side}{name}__", functools.partial(_operator, function, bool(side)))
        for name, function in _OPERATORS.items()
        for side in (("", "r") if name in ("add", "sub", "mul") else ("",))
    ),
    (tl.tensor, "__getitem__", _indexing),
    (tl, "load", _loading),
    (tl, "store", _storing),
    (interpreter, "_get_np_dtype", _remembering),
    (interpreter, "_implicit_cvt", _converting),
    (random, "philox_impl", _random_bits),
]
"""Where each goes, and what makes it from the interpreter's own function."""


def install() -> None:
    """Call it once the interpreter has replaced the language."""
    for owner, name, make in SHORTCUTS:
        shortcut = make(usual := getattr(owner, name))
        shortcut.usual = usual
        replace(owner, **{name: shortcut})
