"""bfloat16 and fp8, which NumPy lacks. The interpreter would do integer sums on their bits.

Here every operation widens to float32, computes, and rounds once to nearest even.
ml_dtypes is not used: it takes half a second to import, and where a GPU saturates fp8 it gives NaN.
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
    return torch.arange(256, dtype=torch.uint8).view(_FP8[name]).float().numpy()


def widened(value: Any) -> Any:
    if type(value) is not _Handle or not _is_narrow(value):
        return value
    name = value.dtype.scalar.name
    if name == "bf16":
        return _Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _Handle(_fp8_values(name)[value.data], tl.float32)


def narrowed(data: Any, dtype: Any, towards_zero: bool = False) -> Any:
    wide = np.array(data, dtype=np.float32)
    if dtype.name == "bf16":
        bits = wide.view(np.uint32)
        kept = (bits if towards_zero else bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return _Handle(np.where(np.isnan(wide), 0x7FC0, kept).astype(np.uint16), dtype)
    largest = torch.finfo(_FP8[dtype.name]).max  # A GPU saturates.
    bits = torch.from_numpy(wide).clamp(-largest, largest).to(_FP8[dtype.name]).view(torch.uint8)
    bits = bits.numpy()
    if towards_zero:
        bits -= np.abs(_fp8_values(dtype.name)[bits]) > np.abs(wide)
    return _Handle(bits, dtype)


def _in_float32(operation: Any) -> Any:
    def compute(builder: Any, first: Any, *rest: Any) -> Any:
        if not _is_narrow(first):
            return operation(builder, first, *rest)
        result = operation(builder, widened(first), *map(widened, rest))
        return result if result.data.dtype == bool else narrowed(result.data, first.dtype.scalar)

    return compute


def _cast(cast: Any, builder: Any, source: Any, target: Any) -> Any:
    if target.scalar.name in _NARROW:
        return narrowed(widened(source).data, target.scalar)
    return cast(builder, widened(source), target)


def _round(convert: Any, builder: Any, source: Any, target: Any, mode: Any) -> Any:
    towards_zero = mode == interpreter._ir.ROUNDING_MODE.RTZ
    if target.scalar.name in _NARROW:
        return narrowed(widened(source).data, target.scalar, towards_zero)
    if towards_zero:
        return convert(builder, source, target, mode)
    return builder.cast_impl(source, target)


def _dot(dot: Any, builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return dot(builder, widened(left), widened(right), *rest)


def _fold(fold: Any, operation: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    """A reduction or scan that the interpreter gives to NumPy whole."""
    if not _is_narrow(values.handle):
        return fold(operation, values, *args, **kwargs)
    wide = tl.tensor(widened(values.handle), values.type.with_element_ty(tl.float32))
    result = fold(operation, wide, *args, **kwargs)

    def restored(part: Any) -> Any:
        if part.dtype != tl.float32:  # The index beside a maximum.
            return part
        form = part.type.with_element_ty(values.dtype) if part.type.is_block() else values.dtype
        return tl.tensor(narrowed(part.handle.data, values.dtype), form)

    return restored(result) if isinstance(result, tl.tensor) else [*map(restored, result)]


def _past_nan(
    fold: Any, operation: Any, values: Any, val_reduce_op: Any, idx_reduce_op: Any
) -> Any:
    """NumPy raises for the index of a maximum among NaNs, as in a padding row. A GPU cannot."""

    def index(data: Any, **where: Any) -> Any:
        hopeless = np.isnan(data).all(axis=where["axis"], keepdims=True)
        return idx_reduce_op(np.where(hopeless, 0, data), **where)

    return fold(operation, values, val_reduce_op, idx_reduce_op and index)


def _atomic(
    update: Any, builder: Any, kind: Any, at: Any, values: Any, mask: Any, *rest: Any
) -> Any:
    if not _is_narrow(values):
        return update(builder, kind, at, values, mask, *rest)
    old = np.zeros_like(values.data)
    for lane in map(tuple, np.argwhere(mask.data)):  # One by one, as addresses may repeat.
        address, value = (_Handle(h.data[lane].reshape(1), h.dtype) for h in (at, values))
        before = builder.create_load(address, None, None, False)
        adds = kind == interpreter._ir.ATOMIC_OP.FADD
        builder.create_store(
            address, builder.create_fadd(before, value) if adds else value, None, None
        )
        old[lane] = before.data[0]
    return _Handle(old, values.dtype.scalar)


def install() -> None:
    builder = interpreter.InterpreterBuilder
    replace(builder, **{name: _in_float32(getattr(builder, name)) for name in _ARITHMETIC})
    around(builder, "cast_impl")(_cast)
    around(builder, "create_fp_to_fp")(_round)
    around(builder, "create_dot")(_dot)
    around(builder, "create_atomic_rmw")(_atomic)
    builder.get_bf16 = lambda self, value: narrowed([value], tl.bfloat16)  # It has none.
    around(interpreter.ReduceOps, "min_max")(_past_nan)
    for name in ("min_max", "sum"):
        around(interpreter.ReduceOps, name)(_fold)
    for name in ("cumsum", "cumprod"):
        around(interpreter.ScanOps, name)(_fold)
