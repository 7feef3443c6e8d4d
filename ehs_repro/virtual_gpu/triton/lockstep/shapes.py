"""Lockstep versions of the Triton operations that depend on a tensor's shape.

In lockstep, many Triton programs run in one vectorized pass. Each tensor's NumPy data then has an
extra last axis with one entry per program, which these operations must leave alone.
"""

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
    """Wrap `data` in a tensor with the same dtype as `tensor`."""
    return tensor_of(data, tensor.dtype, False)


def _as_ints(sizes: Any) -> list[int]:
    return [int(getattr(size, "value", size)) for size in sizes]


class _Semantic:
    """Replaces `TritonSemantic`'s shape operations while many programs run in one vectorized pass.

    Each method keeps the data's extra last axis, which runs over the programs.
    """

    def program_id(self, axis: int) -> Any:
        return tensor_of(programs.ids[axis], tl.int32, False)

    def arange(self, start: int, end: int) -> Any:
        if (end - start).bit_count() != 1:
            programs.refuse()
        return tensor_of(np.arange(start, end, dtype=np.int32)[:, None], tl.int32, False)

    def splat(self, value: Any, shape: Any) -> Any:
        data = value.handle.data
        return _like(value, np.broadcast_to(data, (*_as_ints(shape), data.shape[-1])))

    broadcast_impl_shape = splat

    def expand_dims(self, value: Any, axis: int) -> Any:
        if axis >= value.handle.data.ndim:
            programs.refuse()
        return _like(value, value.handle.data[(slice(None),) * axis + (None,)])

    def reshape(self, value: Any, shape: Any, can_reorder: bool) -> Any:
        data = value.handle.data
        return _like(value, data.reshape(*_as_ints(shape), data.shape[-1]))

    def permute(self, value: Any, axes: Any) -> Any:
        return _like(value, value.handle.data.transpose(*_as_ints(axes), -1))

    def join(self, left: Any, right: Any) -> Any:
        return _like(left, np.stack(np.broadcast_arrays(left.handle.data, right.handle.data), -2))

    def split(self, value: Any) -> Any:
        first, second = np.moveaxis(value.handle.data, -2, 0)
        return _like(value, first), _like(value, second)

    def dot(self, left: Any, right: Any, total: Any, *options: Any) -> Any:
        result = options[-1] or (tl.float32 if total is None else total.dtype)
        a, b = widened(left.handle).data, widened(right.handle).data
        is_supported = left.dtype == right.dtype and result == tl.float32 and a.ndim == b.ndim == 3
        if not (is_supported and a.dtype in (np.float16, np.float32)):
            programs.refuse()
        product = np.matmul(b.T, a.T, dtype=np.float32).T
        return tensor_of(product if total is None else product + total.handle.data, result, False)


@functools.cache
def _shape(sizes: tuple[int, ...]) -> Any:
    return tl.tuple([*map(tl.constexpr, sizes)])


def _shape_property(name: str, measure: Any) -> property:
    """Return a property to replace the `tl.tensor` attribute `name`, "shape" or "numel".

    While many Triton programs run in one vectorized pass, a tensor's NumPy data has an extra last
    axis for the programs. The property then returns `measure(data.shape[:-1])`, the value as one
    program sees it. At other times it returns the value that Triton stored.
    """

    def get(tensor: Any) -> Any:
        return measure(tensor.handle.data.shape[:-1]) if programs.is_on else vars(tensor)[name]

    return property(get, lambda tensor, value: vars(tensor).update({name: value}))


def _new_tensor(original: Any, tensor: Any, handle: Any, form: Any) -> None:
    """Wrap `tl.tensor.__init__`, whose argument `form` is the tensor's Triton type.

    While many Triton programs run in one vectorized pass, every tensor is declared to Triton as a
    scalar, and its real shape is read from its NumPy data. If `form` has a shape (is a
    `tl.block_type`), this raises NotInLockstepError, and the programs run one at a time instead.
    """
    if not programs.is_on:
        return original(tensor, handle, form)
    # A block type can only come from an operation that `_Semantic` does not implement.
    if form.is_block():
        programs.refuse()
    vars(tensor).update(handle=handle, type=form, dtype=form, shape=_shape(()), numel=_ONE)


def _truth(original: Any, tensor: Any) -> bool:
    """Wrap `tl.tensor.__bool__`, for Triton programs that run together in one vectorized pass.

    Return the truth value that all those programs share. Raise DivergedError if the tensor is true
    in some programs and false in others. Outside such a pass, call Triton's `original`.
    """
    data = tensor.handle.data
    if not programs.is_on or data.size != data.shape[-1]:
        return original(tensor)
    return programs.common_value(data.ravel() != 0)


def _index(original: Any, tensor: Any) -> int:
    data = tensor.handle.data
    return (
        int(programs.common_value(data.reshape(data.shape[-1])))
        if programs.is_on
        else original(tensor)
    )


def _reduce_or_scan(original: Any, operation: Any, given: Any) -> Any:
    """Run the reduction or scan `operation` on the tensors `given`, through Triton's `original`.

    While programs run in one vectorized pass, the data's last axis runs over the programs. The
    operation's axis is then adjusted, so that it never combines values of different programs.
    """
    if not (programs.is_on and type(given) is tuple):
        return original(operation, given)
    data = given[0].handle.data
    if operation.axis is None:
        if getattr(operation, "keep_dims", False):
            programs.refuse()
        operation.axis, given = 0, (_like(given[0], data.reshape(-1, data.shape[-1])),)
    elif operation.axis < 0:
        operation.axis += data.ndim - 1
    return original(operation, given)


def _wrap_result(original: Any, operation: Any, data: Any, dtype: Any) -> Any:
    """Wrap the NumPy result of a reduction or scan in a Triton tensor.

    While many Triton programs run in one vectorized pass, every tensor is declared to Triton as a
    scalar, whatever its data's shape, and so is this one. Otherwise Triton's `original` builds it.
    """
    if not programs.is_on:
        return original(operation, data, dtype)
    return tensor_of(data.astype(interpreter._get_np_dtype(dtype)), dtype, False)


def _in_lockstep(owner: object, name: str, replacement: Any) -> None:
    """Patch `owner.name` to call `replacement` only while programs run in one vectorized pass."""
    original = getattr(owner, name)
    replace(owner, **{name: lambda *a, **k: (replacement if programs.is_on else original)(*a, **k)})


def install() -> None:
    # Patch the class, because some Triton releases create a new instance for each function.
    for name in (each for each in dir(TritonSemantic) if each[0] != "_"):
        if name.startswith(_ONE_AT_A_TIME) or hasattr(_Semantic, name):
            _in_lockstep(TritonSemantic, name, getattr(_Semantic, name, programs.refuse))
    tl.tensor.shape = _shape_property("shape", _shape)
    tl.tensor.numel = _shape_property("numel", lambda sizes: tl.constexpr(math.prod(sizes)))
    transposed = tl.tensor.T.fget
    replace(tl.tensor, T=property(lambda x: tl.trans(x) if programs.is_on else transposed(x)))
    around(tl.tensor, "__init__")(_new_tensor)
    around(tl.tensor, "__bool__")(_truth)
    around(tl.tensor, "__index__")(_index)
    around(interpreter.ReduceScanOpInterface, "apply")(_reduce_or_scan)
    around(interpreter.ReduceScanOpInterface, "to_tensor")(_wrap_result)
    _in_lockstep(interpreter.ReduceOps, "generic_reduce", programs.refuse)
    _in_lockstep(interpreter.ScanOps, "generic_scan", programs.refuse)
    # In lockstep `tl.broadcast` would see two scalars, and wrongly return them unchanged.
    for module in (tl, tl.core):
        _in_lockstep(module, "broadcast", programs.refuse)
