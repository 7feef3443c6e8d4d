"""Loads and stores through bare pointers. Each gives None if it leaves one to the interpreter."""

from typing import Any

import numpy as np

from .. import bounds
from .values import LOWEST_ADDRESS, Pointer, assigned, kind_of

_NO_PLACES = np.zeros(0, np.int64)


def _places(pointer: Any, mask: Any) -> Any:
    """The enabled ones, in the array of all memory, if a single allocation holds them all."""
    if type(pointer) is not Pointer:
        return None
    (_, size, _, _), address, lanes = pointer
    if type(mask) is np.ndarray:
        if lanes is None or mask.shape != lanes.shape or mask.dtype.type is not np.bool_:
            return None
        lanes = lanes[mask]
    elif mask is not None:
        if type(mask) is not np.bool_ and type(mask) is not bool:
            return None
        if not mask:
            return _NO_PLACES
    first = (address - LOWEST_ADDRESS) // size
    if lanes is None:
        return first if bounds.running.holds(address, address + size) else None
    if not len(lanes):
        return _NO_PLACES
    lowest, highest = lanes.item(lanes.argmin()), lanes.item(lanes.argmax())
    if bounds.running.holds(address + lowest * size, address + (highest + 1) * size):
        return np.add(lanes, first, dtype=np.int64)
    return None


def _element(value: Any, kind: Any) -> Any:
    """As that type, if it has it or is a whole number that becomes another."""
    if type(value) is kind:
        return value
    source = kind_of(value := assigned(value))
    if source is kind:
        return value
    return value.astype(kind) if {source, kind} == {np.int32, np.int64} else None


def load(pointer: Any, mask: Any = None, other: Any = None) -> Any:
    if (places := _places(pointer, mask)) is None:
        return None
    kind, _, _, memory = pointer.element
    if mask is None:
        return memory[places] if other is None else None
    fill = kind(0) if other is None else _element(other, kind)
    if type(fill) is not kind:
        return None
    if pointer.lanes is None:
        return memory[places] if mask else fill
    if len(places) == len(pointer.lanes):
        return memory[places]
    values = np.empty(len(pointer.lanes), kind)
    values.fill(fill)
    if len(places):
        values[mask] = memory[places]
    return values


def store(pointer: Any, value: Any, mask: Any = None) -> bool | None:
    if (places := _places(pointer, mask)) is None:
        return None
    if (value := _element(value, pointer.element.kind)) is None:
        return None
    if type(value) is np.ndarray:
        if pointer.lanes is None or value.shape != pointer.lanes.shape:
            return None
        value = value[mask] if type(mask) is np.ndarray else value
    if places is not _NO_PLACES:
        pointer.element.memory[places] = value
    return True
