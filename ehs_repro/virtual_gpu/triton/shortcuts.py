"""Short cuts through the Triton interpreter for index arithmetic, loads and stores.

vLLM's kernels are mostly such operations on a handful of elements, where the interpreter
spends its time on type checks. Signed integers and pointers go straight to NumPy here;
anything else takes the interpreter's own path. The tests compare the two.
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
    "and": np.bitwise_and,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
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


def _operator(function: Any, reflected: bool, usual: Callable[..., Any]) -> Callable[..., Any]:
    def operate(tensor: Any, other: Any, **options: Any) -> Any:
        if (right := _integer(other)) is not None:
            if (left := _integer(tensor)) is not None:
                data = function(right[0], left[0]) if reflected else function(left[0], right[0])
                scalar = (
                    tl.int1 if data.dtype == bool else tl.int32 if data.itemsize == 4 else tl.int64
                )
                return _tensor(data, scalar, left[1] or right[1])
            if function is np.add and tensor.dtype.is_ptr():
                step = max(tensor.dtype.element_ty.primitive_bitwidth // 8, 1)
                data = tensor.handle.data + right[0].astype(np.uint64) * np.uint64(step)
                return _tensor(data, tensor.dtype, tensor.type.is_block() or right[1])
        return usual(tensor, other, **options)

    return operate


def _plain_mask(pointer: Any, mask: Any) -> Any:
    """None unless this is an access to whole numbers whose mask needs no broadcasting."""
    if not (type(pointer) is tl.tensor and pointer.dtype.is_ptr()):
        return None
    addresses = pointer.handle.data
    if getattr(pointer.dtype.element_ty, "name", "") not in _INTEGERS or not addresses.ndim:
        return None
    if mask is None:
        return np.ones(addresses.shape, bool)
    same_form = type(mask) is tl.tensor and mask.type.is_block() == pointer.type.is_block()
    usable = (
        same_form and mask.handle.data.dtype == bool and mask.handle.data.shape == addresses.shape
    )
    return mask.handle.data if usable else None


def _loading(usual: Callable[..., Any]) -> Callable[..., Any]:
    def load(pointer: Any, mask: Any = None, other: Any = None, *rest: Any, **options: Any) -> Any:
        enabled = _plain_mask(pointer, mask)
        fits = other is None or (type(other) is int and mask is not None and _integer(other))
        if enabled is None or not fits:
            return usual(pointer, mask, other, *rest, **options)
        element = pointer.dtype.element_ty
        fill = np.full(enabled.shape, other or 0, _INTEGERS[element.name])
        data = interpreter._interpreter.load(pointer.handle.data, enabled, fill, fill.dtype)
        return _tensor(data, element, pointer.type.is_block())

    return load


def _storing(usual: Callable[..., Any]) -> Callable[..., Any]:
    def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        enabled, given = _plain_mask(pointer, mask), _integer(value)
        if enabled is None or given is None or given[0].shape not in ((1,), enabled.shape):
            return usual(pointer, value, mask, *rest, **options)
        data = np.empty(enabled.shape, _INTEGERS[pointer.dtype.element_ty.name])
        data[...] = given[0]
        return interpreter._interpreter.store(pointer.handle.data, data, enabled)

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
