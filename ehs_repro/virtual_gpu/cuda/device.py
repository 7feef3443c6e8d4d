"""The card: what it says of itself, and its random numbers.

Kept: an L40S's compute capability, by which vLLM picks its kernels, or else an H100's.
Dropped: accounting, as torch's own allocations are not counted against the memory. And a
process has one card at a time: every new tensor is on the current one, whichever was asked for.
"""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

import torch

from ..environment import GPU_MODELS, gpu_model
from ..replacing import IfPresent, around, lacking, replace, returning
from ..stubs import stand_in_for

NAME = "ehs-repro virtual GPU"
TOTAL_BYTES = 2 << 30  # vLLM may hold back half of this from its cache.
SHARED_BYTES = 99 << 10
MAJOR, MINOR = GPU_MODELS[gpu_model()]
MOST_CARDS = 4
PROPERTIES = stand_in_for(
    "torch.cuda.get_device_properties()",
    name=NAME,
    total_memory=TOTAL_BYTES,
    major=MAJOR,
    minor=MINOR,
    multi_processor_count=4,
    max_threads_per_multi_processor=1536,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=SHARED_BYTES,
    shared_memory_per_multiprocessor=SHARED_BYTES + 1024,
    L2_cache_size=40 << 20,
    warp_size=32,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName=NAME,
    uuid="00000000-0000-0000-0000-000000000000",
)

MAPPED_BYTES: dict[int, int] = {}
"""By address, what has been mapped through the driver."""

_HostGenerator: Any = torch.Generator
_current = torch.device("cuda", 0)


def current() -> torch.device:
    return _current


def _select(index: int) -> None:
    global _current
    _current = torch.device("cuda", index) if index >= 0 else _current


def _count() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return min(visible.count(",") + 1, MOST_CARDS) if visible else MOST_CARDS


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """A device's generator draws as the host's does, from a state of its own."""

    device = property(lambda self: current())

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        _generators[self._cdata] = self


_generators: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()


def draws_on_device(generator: Any) -> bool:
    """A kernel is handed another Python object for the same state, without our class."""
    return generator._cdata in _generators


DEFAULT_GENERATOR = Generator("cuda")


def _memory_info(device: object = None) -> tuple[int, int]:
    return TOTAL_BYTES - sum(MAPPED_BYTES.values()), TOTAL_BYTES


def _stop_guarding_devices() -> None:
    """Around each operator, torch's C++ asks the driver which device is current."""
    if hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        torch._C._ensureCUDADeviceGuardSet()
        return
    # Older torch has no such switch, so CUDA borrows the CPU's guard, which does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]

    def numbered(value: Any) -> Any:
        """That guard would take a "cuda" with no index for the CPU."""
        named = isinstance(value, (str, torch.device)) and str(value) == "cuda"
        return current() if named else value

    def with_index(function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*map(numbered, args), **{k: numbered(v) for k, v in kwargs.items()})

    for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "to")):
        around(owner, name)(with_index)
    replace(torch.Tensor, cuda=lambda tensor, device=None, **kwargs: tensor.to(current(), **kwargs))


def install() -> None:
    _stop_guarding_devices()
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        # Never marked as initialised, so that a process may still fork, as there is no context.
        replace(module, _lazy_init=returning(None))
    for module in (torch.cuda, torch.cuda.random):
        replace(module, _lazy_call=lambda call, **kwargs: call())
    replace(torch, Generator=Generator)
    replace(torch.backends.cudnn, enabled=False)
    replace(
        torch._C,
        _cuda_getDeviceCount=lambda: _count(),
        _cuda_getDevice=lambda: current().index,
        _cuda_setDevice=lambda index: _select(index),
        _cuda_canDeviceAccessPeer=returning(False),
        _cuda_setMemoryFraction=returning(None),
        _cuda_getMemoryFraction=IfPresent(returning(1.0)),
        _cuda_resetPeakMemoryStats=returning(None),
        _cuda_resetAccumulatedMemoryStats=returning(None),
        _host_emptyCache=IfPresent(returning(None)),
        _accelerator_getDeviceIndex=IfPresent(lambda: current().index),
        _accelerator_setDeviceIndex=IfPresent(lambda index: _select(index)),
        _accelerator_exchangeDevice=IfPresent(returning(0)),
        _accelerator_maybeExchangeDevice=IfPresent(returning(0)),
        _accelerator_isAllocatorInitialized=IfPresent(returning(False)),
        _accelerator_resetPeakStats=IfPresent(returning(None)),
        _accelerator_resetAccumulatedStats=IfPresent(returning(None)),
        _accelerator_emptyHostCache=IfPresent(returning(None)),
        _accelerator_getMemoryInfo=IfPresent(lambda index: _memory_info()),
    )
    replace(
        torch.cuda,
        default_generators=(DEFAULT_GENERATOR,) * MOST_CARDS,
        _device_count_nvml=lambda: _count(),
        _exchange_device=returning(0),
        _maybe_exchange_device=returning(0),
        get_device_properties=returning(PROPERTIES),
        cudart=lacking("the CUDA runtime, called directly,"),
    )
    for module in (torch.cuda, torch.cuda.memory):
        replace(module, mem_get_info=_memory_info)
