"""The virtual GPU's device properties, current device and random number generators.

The device reports the compute capability of an L40S or an H100, and vLLM chooses its kernels by
that value. Two things differ from CUDA. Torch's allocations are not counted as used memory. Every
new tensor is placed on the process's current device, whichever device index was requested.
"""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

import torch

from ..environment import GPU_MODELS, gpu_model
from ..replacing import IfPresent, around, replace, returning
from ..stubs import make_stub

NAME = "ehs-repro virtual GPU"
TOTAL_BYTES = 2 << 30  # vLLM may reserve half of this and not use it for the KV cache.
SHARED_BYTES = 99 << 10
MAJOR, MINOR = GPU_MODELS[gpu_model()]
MAX_GPUS = 4
PROPERTIES = make_stub(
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
"""The size of each range mapped through the driver's virtual memory API, by start address."""

_HostGenerator: Any = torch.Generator
_current = torch.device("cuda", 0)


def current() -> torch.device:
    """Return the current CUDA device of this process."""
    return _current


def _select(index: int) -> None:
    global _current
    _current = torch.device("cuda", index) if index >= 0 else _current


def _count() -> int:
    """Return the number of virtual GPUs: 4, or fewer if CUDA_VISIBLE_DEVICES lists fewer."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return min(visible.count(",") + 1, MAX_GPUS) if visible else MAX_GPUS


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    """A metaclass that keeps `isinstance(x, torch.Generator)` true for CPU generators too."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Replaces torch.Generator. A "cuda" generator is a CPU generator with its own state."""

    device = property(lambda self: current())

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        _generators[self._cdata] = self


_generators: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()


def is_cuda_generator(generator: Any) -> bool:
    """Return True if `generator` was created for a CUDA device.

    `isinstance` cannot be used. Torch passes a kernel a new Python object for the same C++
    generator, and that object is not an instance of this module's `Generator` subclass.
    """
    return generator._cdata in _generators


DEFAULT_GENERATOR = Generator("cuda")


def _memory_info(device: object = None) -> tuple[int, int]:
    """Return the free and total bytes, as `torch.cuda.mem_get_info` does."""
    return TOTAL_BYTES - sum(MAPPED_BYTES.values()), TOTAL_BYTES


def _disable_device_guard() -> None:
    """Disable torch's CUDA device guard, which calls the driver around every operator.

    On older torch, also make `torch.tensor`, `torch.as_tensor`, `Tensor.to` and `Tensor.cuda` add
    the current device's index to a plain "cuda".
    """
    if hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        torch._C._ensureCUDADeviceGuardSet()
        return
    # Older torch has no such function, so the CPU's guard, which does nothing, is copied into
    # CUDA's entry of the guard registry.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]

    def with_device_index(value: Any) -> Any:
        """Return the current CUDA device if `value` is plain "cuda", and otherwise `value`.

        The CPU's device guard, which replaces CUDA's, would treat "cuda" with no index as the CPU.
        """
        named = isinstance(value, (str, torch.device)) and str(value) == "cuda"
        return current() if named else value

    def call_with_device_index(function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(
            *map(with_device_index, args), **{k: with_device_index(v) for k, v in kwargs.items()}
        )

    for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "to")):
        around(owner, name)(call_with_device_index)
    replace(torch.Tensor, cuda=lambda tensor, device=None, **kwargs: tensor.to(current(), **kwargs))


def install() -> None:
    _disable_device_guard()
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        # CUDA is never marked as initialized, so that the process can still fork. That is safe
        # because there is no CUDA context.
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
        default_generators=(DEFAULT_GENERATOR,) * MAX_GPUS,
        _device_count_nvml=lambda: _count(),
        _exchange_device=returning(0),
        _maybe_exchange_device=returning(0),
        get_device_properties=returning(PROPERTIES),
    )
    for module in (torch.cuda, torch.cuda.memory):
        replace(module, mem_get_info=_memory_info)
