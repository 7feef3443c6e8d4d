"""The operations that depend on a block's shape, for data whose last axis is the programs'."""

import functools
import math
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ...replacing import around, replace
from ..narrow_floats import widened
from ..tensors import tensor_of
from . import programs

_ONE = tl.constexpr(1)
_ONE_AT_A_TIME = (
    *("atomic_", "descriptor_", "make_block_ptr", "make_tensor_descriptor", "unsplat"),
    *("device_print", "histogram", "gather", "cat", "dot_scaled"),
)


def _like(tensor: Any, data: Any) -> Any:
    return tensor_of(data, tensor.dtype, False)


def _plain(sizes: Any) -> list[int]:
    return [int(getattr(size, "value", size)) for size in sizes]


class _Semantic:
    """In lockstep, these take the place of `TritonSemantic`'s own."""

    def program_id(self, axis: int) -> Any:
        return tensor_of(programs.ids[axis], tl.int32, False)

    def arange(self, start: int, end: int) -> Any:
        if (end - start).bit_count() != 1:
            programs.refuse()
        return tensor_of(np.arange(start, end, dtype=np.int32)[:, None], tl.int32, False)

    def splat(self, value: Any, shape: Any) -> Any:
        data = value.handle.data
        return _like(value, np.broadcast_to(data, (*_plain(shape), data.shape[-1])))

    broadcast_impl_shape = splat

    def expand_dims(self, value: Any, axis: int) -> Any:
        if axis >= value.handle.data.ndim:
            programs.refuse()
        return _like(value, value.handle.data[(slice(None),) * axis + (None,)])

    def reshape(self, value: Any, shape: Any, can_reorder: bool) -> Any:
        data = value.handle.data
        return _like(value, data.reshape(*_plain(shape), data.shape[-1]))

    def permute(self, value: Any, axes: Any) -> Any:
        return _like(value, value.handle.data.transpose(*_plain(axes), -1))

    def join(self, left: Any, right: Any) -> Any:
        return _like(left, np.stack(np.broadcast_arrays(left.handle.data, right.handle.data), -2))

    def split(self, value: Any) -> Any:
        first, second = np.moveaxis(value.handle.data, -2, 0)
        return _like(value, first), _like(value, second)

    def dot(self, left: Any, right: Any, total: Any, *options: Any) -> Any:
        result = options[-1] or (tl.float32 if total is None else total.dtype)
        a, b = widened(left.handle).data, widened(right.handle).data
        is_usual = left.dtype == right.dtype and result == tl.float32 and a.ndim == b.ndim == 3
        if not (is_usual and a.dtype in (np.float16, np.float32)):
            programs.refuse()
        product = np.matmul(b.T, a.T, dtype=np.float32).T
        return tensor_of(product if total is None else product + total.handle.data, result, False)


@functools.cache
def _shape(sizes: tuple[int, ...]) -> Any:
    return tl.tuple([*map(tl.constexpr, sizes)])


def _measured(name: str, measure: Any) -> property:
    def get(tensor: Any) -> Any:
        return measure(tensor.handle.data.shape[:-1]) if programs.is_on else vars(tensor)[name]

    return property(get, lambda tensor, value: vars(tensor).update({name: value}))


def _new_tensor(usual: Any, tensor: Any, handle: Any, form: Any) -> None:
    if not programs.is_on:
        return usual(tensor, handle, form)
    if form.is_block():  # It comes from an operation that `_Semantic` does not know.
        programs.refuse()
    vars(tensor).update(handle=handle, type=form, dtype=form, shape=_shape(()), numel=_ONE)


def _truth(usual: Any, tensor: Any) -> bool:
    data = tensor.handle.data
    if not programs.is_on or data.size != data.shape[-1]:
        return usual(tensor)
    return programs.agreed(data.ravel() != 0)


def _index(usual: Any, tensor: Any) -> int:
    data = tensor.handle.data
    return int(programs.agreed(data.reshape(data.shape[-1]))) if programs.is_on else usual(tensor)


def _fold(usual: Any, operation: Any, given: Any) -> Any:
    """A reduction or a scan, whose axis must not be the programs'."""
    if not (programs.is_on and type(given) is tuple):
        return usual(operation, given)
    data = given[0].handle.data
    if operation.axis is None:
        if getattr(operation, "keep_dims", False):
            programs.refuse()
        operation.axis, given = 0, (_like(given[0], data.reshape(-1, data.shape[-1])),)
    elif operation.axis < 0:
        operation.axis += data.ndim - 1
    return usual(operation, given)


def _folded(usual: Any, operation: Any, data: Any, dtype: Any) -> Any:
    if not programs.is_on:
        return usual(operation, data, dtype)
    return tensor_of(data.astype(interpreter._get_np_dtype(dtype)), dtype, False)


def _in_lockstep(owner: object, name: str, stand_in: Any) -> None:
    usual = getattr(owner, name)
    replace(owner, **{name: lambda *a, **k: (stand_in if programs.is_on else usual)(*a, **k)})


def install() -> None:
    # On the class, as some releases of Triton make an instance for each function.
    for name in (each for each in dir(TritonSemantic) if each[0] != "_"):
        if name.startswith(_ONE_AT_A_TIME) or hasattr(_Semantic, name):
            _in_lockstep(TritonSemantic, name, getattr(_Semantic, name, programs.refuse))
    tl.tensor.shape = _measured("shape", _shape)
    tl.tensor.numel = _measured("numel", lambda sizes: tl.constexpr(math.prod(sizes)))
    transposed = tl.tensor.T.fget
    replace(tl.tensor, T=property(lambda x: tl.trans(x) if programs.is_on else transposed(x)))
    around(tl.tensor, "__init__")(_new_tensor)
    around(tl.tensor, "__bool__")(_truth)
    around(tl.tensor, "__index__")(_index)
    around(interpreter.ReduceScanOpInterface, "apply")(_fold)
    around(interpreter.ReduceScanOpInterface, "to_tensor")(_folded)
    _in_lockstep(interpreter.ReduceOps, "generic_reduce", programs.refuse)
    _in_lockstep(interpreter.ScanOps, "generic_scan", programs.refuse)
    for module in (tl, tl.core):  # Here it would leave both as they are.
        _in_lockstep(module, "broadcast", programs.refuse)
