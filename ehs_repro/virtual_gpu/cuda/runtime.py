"""The functions of the CUDA runtime library that Python code calls directly.

These are the ones that register existing host memory as pinned. As in CUDA, they return an error
code and do not raise.
"""

import enum
from typing import Any

import torch

from ..replacing import replace, returning
from ..stubs import make_stub
from . import memory
from .races.access_log import caller, create_allocation_record
from .races.clocks import host_clocks


class Status(enum.IntEnum):
    """The values of `cudaError_t` that this module returns."""

    success = 0
    invalid_value = 1
    already_registered = 712
    not_registered = 713


_MESSAGES = {
    Status.success: "no error",
    Status.invalid_value: "invalid argument",
    Status.already_registered: "part or all of the requested memory range is already mapped",
    Status.not_registered: "pointer does not correspond to a registered memory region",
}
_registered: dict[int, Any] = {}
"""A CPU storage for each registered range, by start address. It does not own the memory."""


def host_register(address: int, size: int, flags: int = 0) -> Status:
    """Implement `cudaHostRegister`: make a range of host memory pinned, so kernels may use it."""
    if not address or size <= 0:
        return Status.invalid_value
    overlaps = any(
        start < address + size and address < start + storage.nbytes()
        for start, storage in _registered.items()
    )
    if overlaps:
        return Status.already_registered
    _registered[address] = storage = memory.host_storage_at(address, size)
    storage.pinned = True
    memory.make_reachable(storage)
    if host_clocks.is_on:
        create_allocation_record(storage, caller())
    return Status.success


def host_unregister(address: int) -> Status:
    """Implement `cudaHostUnregister`, which takes the start address of a registered range."""
    return Status.not_registered if _registered.pop(address, None) is None else Status.success


def error_string(status: int) -> str:
    """Implement `cudaGetErrorString`."""
    return _MESSAGES[Status(status)]


def install() -> None:
    cudart = make_stub(
        "torch.cuda.cudart()",
        cudaError=Status,
        cudaGetErrorString=error_string,
        cudaHostRegister=host_register,
        cudaHostUnregister=host_unregister,
    )
    replace(torch.cuda, cudart=returning(cudart))
