"""Pinned host memory, which kernels and captured copies may access directly."""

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
    """Mark a CPU tensor's storage as pinned, and return the tensor.

    No copy is made, so use this only on a new tensor that no other code refers to.
    """
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    storage = tensor.untyped_storage()
    storage.pinned = True
    memory.make_reachable(storage)
    if host_clocks.is_on:
        host.watch(tensor)
    return tensor


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    """Return True if the tensor's memory is pinned.

    As in the CUDA driver, the address decides. A tensor made from a NumPy view of pinned memory is
    therefore pinned too.
    """
    if not tensor.is_cpu:
        return False
    storage = tensor.untyped_storage()
    if hasattr(storage, "pinned"):
        return True
    # A resizable storage owns its memory, so it cannot be part of a pinned allocation.
    return not storage.resizable() and hasattr(memory.allocation_at(storage.data_ptr()), "pinned")


def _pinned_copy(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def _allocate(factory: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Wrap a tensor factory such as `torch.empty`, to implement `pin_memory=True`."""
    if kwargs.pop("pin_memory", None):
        return pin(factory(*args, **kwargs))
    return factory(*args, **kwargs)


def install() -> None:
    # `with torch.device(...)` recognizes factory functions by identity, from a cached set. That
    # cache must be filled before the functions are wrapped.
    _device._device_constructors()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS)):
        for name in names.split():
            around(owner, name)(_allocate)
    replace(torch.Tensor, is_pinned=is_pinned, pin_memory=_pinned_copy)
