"""Adds bfloat16 and fp8 arithmetic to Triton's interpreter.

NumPy has neither type, so the interpreter would do integer arithmetic on their bit patterns. Here
each operation converts to float32, computes, and rounds once to nearest even.

ml_dtypes is not used, because it takes half a second to import and because it overflows fp8 to NaN
where a GPU saturates.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from ..replacing import around, replace

_Handle = interpreter.TensorHandle
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_NARROW = {"bf16", *_FP8}
_ARITHMETIC = ("binary_op", "unary_op", "create_fma", "create_clampf")


def _is_narrow(handle: Any) -> bool:
    return handle.data.itemsize <= 2 and handle.dtype.scalar.name in _NARROW


@functools.cache
def _fp8_values(name: str) -> Any:
    """Return a table of the float32 value of each of an fp8 type's 256 bit patterns."""
    return torch.arange(256, dtype=torch.uint8).view(_FP8[name]).float().numpy()


def widened(value: Any) -> Any:
    """Convert a bfloat16 or fp8 tensor handle to float32. Return any other value unchanged."""
    if type(value) is not _Handle or not _is_narrow(value):
        return value
    name = value.dtype.scalar.name
    if name == "bf16":
        return _Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _Handle(_fp8_values(name)[value.data], tl.float32)


def narrowed(data: Any, dtype: Any, towards_zero: bool = False) -> Any:
    """Round `data` to the bfloat16 or fp8 type `dtype`, and return a tensor handle of its bits.

    Rounding is to nearest even unless `towards_zero` is set. An fp8 overflow saturates.
    """
    wide = np.array(data, dtype=np.float32)
    if dtype.name == "bf16":
        bits = wide.view(np.uint32)
        kept = (bits if towards_zero else bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return _Handle(np.where(np.isnan(wide), 0x7FC0, kept).astype(np.uint16), dtype)
    largest = torch.finfo(_FP8[dtype.name]).max  # A GPU saturates on overflow.
    bits = torch.from_numpy(wide).clamp(-largest, largest).to(_FP8[dtype.name]).view(torch.uint8)
    bits = bits.numpy()
    if towards_zero:
        bits -= np.abs(_fp8_values(dtype.name)[bits]) > np.abs(wide)
    return _Handle(bits, dtype)


def _in_float32(operation: Any) -> Any:
    """Wrap an interpreter operation so that it computes bfloat16 and fp8 operands in float32."""

    def compute(builder: Any, first: Any, *rest: Any) -> Any:
        if not _is_narrow(first):
            return operation(builder, first, *rest)
        result = operation(builder, widened(first), *map(widened, rest))
        return result if result.data.dtype == bool else narrowed(result.data, first.dtype.scalar)

    return compute


def _cast(cast: Any, builder: Any, source: Any, to_type: Any) -> Any:
    if to_type.scalar.name in _NARROW:
        return narrowed(widened(source).data, to_type.scalar)
    return cast(builder, widened(source), to_type)


def _round(convert: Any, builder: Any, source: Any, to_type: Any, mode: Any) -> Any:
    towards_zero = mode == interpreter._ir.ROUNDING_MODE.RTZ
    if to_type.scalar.name in _NARROW:
        return narrowed(widened(source).data, to_type.scalar, towards_zero)
    if towards_zero:
        return convert(builder, source, to_type, mode)
    return builder.cast_impl(source, to_type)


def _dot(dot: Any, builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return dot(builder, widened(left), widened(right), *rest)


def _reduce_in_float32(fold: Any, operation: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a reduction or scan of bfloat16 or fp8 values in float32, and round only the result.

    This wraps `fold`, an interpreter method that reduces or scans with a single NumPy call. Values
    of other types are passed to `fold` unchanged.
    """
    if not _is_narrow(values.handle):
        return fold(operation, values, *args, **kwargs)
    wide = tl.tensor(widened(values.handle), values.type.with_element_ty(tl.float32))
    result = fold(operation, wide, *args, **kwargs)

    def restored(part: Any) -> Any:
        if part.dtype != tl.float32:  # This is the index that comes with a minimum or maximum.
            return part
        form = part.type.with_element_ty(values.dtype) if part.type.is_block() else values.dtype
        return tl.tensor(narrowed(part.handle.data, values.dtype), form)

    return restored(result) if isinstance(result, tl.tensor) else [*map(restored, result)]


def _min_max_allowing_nan(
    fold: Any, operation: Any, values: Any, val_reduce_op: Any, idx_reduce_op: Any
) -> Any:
    """Wrap the interpreter's min/max reduction `fold`, so that an all-NaN slice gives index 0.

    NumPy's `nanargmin` and `nanargmax` raise for such a slice, which can occur in a padding row. A
    GPU does not raise.
    """

    def index(data: Any, **where: Any) -> Any:
        is_all_nan = np.isnan(data).all(axis=where["axis"], keepdims=True)
        return idx_reduce_op(np.where(is_all_nan, 0, data), **where)

    return fold(operation, values, val_reduce_op, idx_reduce_op and index)


def _atomic(
    update: Any, builder: Any, kind: Any, at: Any, values: Any, mask: Any, *rest: Any
) -> Any:
    """Wrap the interpreter's atomic `update`, to support add and exchange on bfloat16 and fp8.

    `kind` is the atomic operation, and `at` holds the addresses. Return the values that those
    addresses held before the update.
    """
    if not _is_narrow(values):
        return update(builder, kind, at, values, mask, *rest)
    old = np.zeros_like(values.data)
    # Update one element at a time, because addresses may repeat.
    for element in map(tuple, np.argwhere(mask.data)):
        address, value = (_Handle(h.data[element].reshape(1), h.dtype) for h in (at, values))
        before = builder.create_load(address, None, None, False)
        adds = kind == interpreter._ir.ATOMIC_OP.FADD
        builder.create_store(
            address, builder.create_fadd(before, value) if adds else value, None, None
        )
        old[element] = before.data[0]
    return _Handle(old, values.dtype.scalar)


def install() -> None:
    builder = interpreter.InterpreterBuilder
    replace(builder, **{name: _in_float32(getattr(builder, name)) for name in _ARITHMETIC})
    around(builder, "cast_impl")(_cast)
    around(builder, "create_fp_to_fp")(_round)
    around(builder, "create_dot")(_dot)
    around(builder, "create_atomic_rmw")(_atomic)
    # The interpreter's builder has no method for bfloat16 constants.
    builder.get_bf16 = lambda self, value: narrowed([value], tl.bfloat16)
    around(interpreter.ReduceOps, "min_max")(_min_max_allowing_nan)
    for name in ("min_max", "sum"):
        around(interpreter.ReduceOps, name)(_reduce_in_float32)
    for name in ("cumsum", "cumprod"):
        around(interpreter.ScanOps, name)(_reduce_in_float32)
