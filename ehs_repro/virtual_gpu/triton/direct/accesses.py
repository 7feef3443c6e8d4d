"""`tl.load` and `tl.store` for Triton kernels that run directly on NumPy values.

Each returns None for arguments that it does not handle, and Triton's interpreter then runs instead.
"""

from typing import Any

import numpy as np

from .. import bounds
from .values import LOWEST_ADDRESS, Pointer, as_assigned, kind_of

_NO_INDICES = np.zeros(0, np.int64)


def _memory_indices(pointer: Any, mask: Any) -> Any:
    """Return the positions of the elements that a Triton load or store accesses.

    The positions are indices into `Element.memory`, an array over the whole address space. Return
    None, so that Triton's interpreter runs instead, if `pointer` is not a `Pointer`, if `mask` is
    not None, a bool or a bool array of the pointer's shape, or if no single allocation contains all
    the elements that `mask` enables.
    """
    if type(pointer) is not Pointer:
        return None
    (_, size, _, _), address, offsets = pointer
    if type(mask) is np.ndarray:
        if offsets is None or mask.shape != offsets.shape or mask.dtype.type is not np.bool_:
            return None
        offsets = offsets[mask]
    elif mask is not None:
        if type(mask) is not np.bool_ and type(mask) is not bool:
            return None
        if not mask:
            return _NO_INDICES
    first = (address - LOWEST_ADDRESS) // size
    if offsets is None:
        return first if bounds.running.holds(address, address + size) else None
    if not len(offsets):
        return _NO_INDICES
    lowest, highest = offsets.item(offsets.argmin()), offsets.item(offsets.argmax())
    if bounds.running.holds(address + lowest * size, address + (highest + 1) * size):
        return np.add(offsets, first, dtype=np.int64)
    return None


def _as_element_type(value: Any, kind: Any) -> Any:
    """Return `value` as the NumPy type `kind`, or None if the interpreter must convert it.

    Only conversions between int32 and int64 are done here.
    """
    if type(value) is kind:
        return value
    source = kind_of(value := as_assigned(value))
    if source is kind:
        return value
    return value.astype(kind) if {source, kind} == {np.int32, np.int64} else None


def load(pointer: Any, mask: Any = None, other: Any = None) -> Any:
    if (indices := _memory_indices(pointer, mask)) is None:
        return None
    kind, _, _, memory = pointer.element
    if mask is None:
        return memory[indices] if other is None else None
    fill = kind(0) if other is None else _as_element_type(other, kind)
    if type(fill) is not kind:
        return None
    if pointer.offsets is None:
        return memory[indices] if mask else fill
    if len(indices) == len(pointer.offsets):
        return memory[indices]
    values = np.empty(len(pointer.offsets), kind)
    values.fill(fill)
    if len(indices):
        values[mask] = memory[indices]
    return values


def store(pointer: Any, value: Any, mask: Any = None) -> bool | None:
    if (indices := _memory_indices(pointer, mask)) is None:
        return None
    if (value := _as_element_type(value, pointer.element.kind)) is None:
        return None
    if type(value) is np.ndarray:
        if pointer.offsets is None or value.shape != pointer.offsets.shape:
            return None
        value = value[mask] if type(mask) is np.ndarray else value
    if indices is not _NO_INDICES:
        pointer.element.memory[indices] = value
    return True
