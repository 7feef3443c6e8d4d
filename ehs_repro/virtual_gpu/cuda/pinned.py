"""Pinned host memory, which a kernel or a captured copy may read where it lies."""

from typing import Any

import torch
from torch.utils import _device

from ..replacing import around, replace
from . import memory
from .races import host
from .races.clocks import host_clocks

_FACTORIES = """arange empty empty_like empty_strided full full_like ones ones_like rand rand_like
randint randn randn_like randperm tensor zeros zeros_like"""
_METHODS = "new_empty new_full new_ones new_tensor new_zeros"


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """In place, so only for memory that nothing else has seen."""
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    storage = tensor.untyped_storage()
    storage.pinned = True
    memory.make_reachable(storage)
    if host_clocks.is_on:
        host.watch(tensor)
    return tensor


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    """By address, as the driver tells: a tensor made from pinned NumPy memory is pinned."""
    if not tensor.is_cpu:
        return False
    storage = tensor.untyped_storage()
    if hasattr(storage, "pinned"):
        return True
    # One that can be resized owns its memory, so it lies in no other.
    return not storage.resizable() and hasattr(memory.allocation_at(storage.data_ptr()), "pinned")


def _pinned_copy(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def _allocate(factory: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if kwargs.pop("pin_memory", None):
        return pin(factory(*args, **kwargs))
    return factory(*args, **kwargs)


def install() -> None:
    # `with torch.device(...)` knows factories by identity, from a list that it caches.
    _device._device_constructors()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS)):
        for name in names.split():
            around(owner, name)(_allocate)
    replace(torch.Tensor, is_pinned=is_pinned, pin_memory=_pinned_copy)
