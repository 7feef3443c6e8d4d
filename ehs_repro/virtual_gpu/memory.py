"""Device memory and device queries.

Kept: "cuda" is accepted wherever torch takes a device, and a transfer makes a copy.
Dropped: two address spaces. Every tensor reports the CPU as its device.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _device

from .graphs import refuse_while_capturing
from .stand_in import replace, returning

NAME = "ehs-repro virtual GPU"
TOTAL_BYTES = 1 << 30
CAPABILITY = (8, 0)
COMPUTE_UNITS = 4

_FACTORIES = (
    "arange as_tensor asarray empty empty_like empty_strided eye full full_like linspace "
    "normal ones ones_like rand rand_like randint randint_like randn randn_like randperm "
    "tensor tril_indices triu_indices zeros zeros_like"
)
_TENSOR_FACTORIES = "new_empty new_full new_ones new_tensor new_zeros"


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _allocating_on_host(factory: Callable[..., Any]) -> Callable[..., Any]:
    def allocate(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    allocate.__name__ = factory.__name__
    return allocate


def _transferring(convert: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        device = args[0] if args else kwargs.get("device")
        if _is_cuda(device):
            args = ("cpu", *args[1:]) if args else args
            kwargs = kwargs if args else {**kwargs, "device": "cpu"}
        # Only a real transfer asks not to block, and its source may be reused afterwards.
        if kwargs.get("non_blocking") and isinstance(device, (str, torch.device)):
            kwargs["copy"] = True
        return convert(tensor, *args, **kwargs)

    return to


def _copy_to_host(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    refuse_while_capturing("Tensor.cpu")
    return tensor.clone()


def _redirect_default_device() -> None:
    initialise = _device.DeviceContext.__init__

    @functools.wraps(initialise)
    def on_host(self: Any, device: Any) -> None:
        initialise(self, "cpu" if _is_cuda(device) else device)

    replace(_device.DeviceContext, __init__=on_host)


def install() -> None:
    # `with torch.device(...)` knows factories by identity, from a list that it caches.
    _device._device_constructors()
    _redirect_default_device()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _TENSOR_FACTORIES)):
        for name in names.split():
            setattr(owner, name, _allocating_on_host(getattr(owner, name)))
    replace(
        torch.Tensor,
        to=_transferring(torch.Tensor.to),
        cpu=_copy_to_host,
        cuda=lambda tensor, *args, **kwargs: tensor.clone(),
        pin_memory=lambda tensor, *args, **kwargs: tensor.clone(),
        is_pinned=returning(True),
    )
    properties = SimpleNamespace(
        name=NAME,
        total_memory=TOTAL_BYTES,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        multi_processor_count=COMPUTE_UNITS,
    )
    replace(
        torch.cuda,
        device=returning(contextlib.nullcontext()),
        set_device=returning(None),
        current_device=returning(0),
        get_device_name=returning(NAME),
        get_device_capability=returning(CAPABILITY),
        get_device_properties=returning(properties),
        is_bf16_supported=returning(True),
    )
    for module in (torch.cuda, getattr(torch, "accelerator", torch.cuda)):
        replace(
            module,
            mem_get_info=returning((TOTAL_BYTES, TOTAL_BYTES)),
            get_memory_info=returning((TOTAL_BYTES, TOTAL_BYTES)),
            memory_stats=returning(defaultdict(int)),
            memory_allocated=returning(0),
            max_memory_allocated=returning(0),
            memory_reserved=returning(0),
            reset_peak_memory_stats=returning(None),
            empty_cache=returning(None),
            empty_host_cache=returning(None),
            set_device_index=returning(None),
            current_device_index=returning(0),
            device_index=returning(contextlib.nullcontext()),
        )
