"""Operators that allocate, resize or copy memory, and so cannot simply run their CPU kernel."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import CaptureError
from . import memory, pinned
from .launches import allocate, launch, track_allocation
from .races.access_log import access_log, allocation_record_of
from .races.clocks import host_clocks
from .streams import current_stream

_aten = torch.ops.aten
_empty_like = torch._C._VariableFunctions.empty_like
_META = torch.device("meta")
_LARGE_BYTES = 1 << 20


@functools.lru_cache(maxsize=1024)
def _strides(*shape: int, memory_format: Any = None) -> tuple[int, ...]:
    return _aten.empty.memory_format(shape, device=_META, memory_format=memory_format).stride()


def _empty(shape: list[int], dtype: Any = None, memory_format: Any = None, **unused: Any) -> Any:
    strides = _strides(*shape, memory_format=memory_format)
    return allocate(shape, strides, dtype or torch.get_default_dtype())


def _empty_strided(shape: list[int], strides: list[int], dtype: Any = None, **unused: Any) -> Any:
    return allocate(shape, strides, dtype or torch.get_default_dtype())


def _zeros(shape: list[int], dtype: Any = None, **unused: Any) -> torch.Tensor:
    """Implement `torch.zeros`, with which vLLM allocates its KV cache.

    Outside a graph capture, tensors of 1 MiB or more come from `np.zeros`, which uses no physical
    memory until it is written.
    """
    dtype = dtype or torch.get_default_dtype()
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or current_stream().capture:
        return _empty(shape, dtype).zero_()
    zeros = memory.on_device(torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape))
    return track_allocation(zeros) if host_clocks.is_watching() else zeros


def _copy(destination: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """Implement `copy_`, with CUDA's rules for synchronization and for copies during a capture.

    The host waits for a host-device copy that is blocking, or whose destination is pageable. During
    a capture, a host-device copy must be non-blocking and use pinned memory.
    """
    if not isinstance(source, torch.Tensor):
        return destination.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    stream, waits = current_stream(), False
    destination_view = (
        memory.host_view(destination) if destination.is_cuda else destination.detach()
    )
    source_view = memory.host_view(source) if source.is_cuda else source.detach()
    if destination.is_cuda != source.is_cuda and destination.numel():
        if stream.capture and not non_blocking:
            raise CaptureError("a blocking copy between host and device")
        is_pageable = (stream.capture or host_clocks.is_on) and not pinned.is_pinned(
            source_view if destination.is_cuda else destination_view
        )
        if stream.capture and is_pageable:
            raise CaptureError("a copy between the device and host memory that is not pinned")
        # A copy from or to pageable memory has finished with that memory when the call returns. So
        # a pageable source is cloned now, and a copy to a pageable destination makes the host wait.
        source_view = source_view.clone() if is_pageable and destination.is_cuda else source_view
        waits = not non_blocking or bool(is_pageable and source.is_cuda)
    launch(functools.partial(destination_view.copy_, source_view))
    is_logged = (
        host_clocks.is_watching()
        and destination.numel()
        and not (stream.capture or stream.is_delayed)
    )
    if is_logged and source.is_cuda and not destination.is_cuda:
        access_log.note_destination(
            source_view.untyped_storage(), stream.stream_key, destination_view.untyped_storage()
        )
    if waits:
        stream.make_host_wait("a copy")
    return destination


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Implement `record_stream`: tell the race checker that `stream` also uses this allocation."""
    if record := allocation_record_of(memory.host_storage(tensor)):
        record.record_stream_keys.add((os.getpid(), stream.stream_id))


def _to_copy(source: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    options.pop("pin_memory", None)
    destination = _empty_like(source, **options)
    if non_blocking and destination.is_cpu:
        pinned.pin(destination)
    return destination if destination.is_meta else _copy(destination, source, non_blocking)


def _copy_each(destinations: list[Any], sources: list[Any], non_blocking: bool = False) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source, non_blocking)


def _resize(tensor: torch.Tensor, shape: list[int], memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == shape and memory_format is None:
        return tensor
    strides = _strides(*shape, memory_format=memory_format)
    offset = tensor.storage_offset()
    capacity = tensor.untyped_storage().nbytes() // tensor.itemsize - offset
    if memory.span_bytes(shape, strides, tensor.dtype) <= capacity * tensor.itemsize:
        return tensor.as_strided_(shape, strides, offset)
    grown = allocate(shape, strides, tensor.dtype)
    _copy(grown.as_strided([capacity], [1]), tensor.as_strided([capacity], [1]))
    tensor.data = grown
    return tensor


def _set(tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any = ()) -> Any:
    strides = strides or _strides(*shape)
    tensor.data = memory.tensor_in(storage, offset, shape, strides, tensor.dtype)
    return tensor


OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::empty.memory_format": _empty,
    "aten::empty_strided": _empty_strided,
    "aten::zeros": _zeros,
    "aten::copy_": _copy,
    "aten::_foreach_copy_": _copy_each,
    "aten::_to_copy": _to_copy,
    "aten::resize_": _resize,
    "aten::set_.source_Storage_storage_offset": _set,
    "aten::record_stream": _record_stream,
}


def clone_storage(clone: Callable[[Any], Any], storage: Any) -> Any:
    """Wrap `UntypedStorage.clone`, so that it copies a CUDA storage within the virtual GPU.

    `copy.deepcopy` calls that method, and the original would use CUDA's real allocator.
    """
    if storage.device.type != "cuda":
        return clone(storage)
    return memory.tensor_in(storage, 0, [len(storage)], [1], torch.uint8).clone().untyped_storage()
