"""Allocation and copies: the operators that know of more than one side."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import CaptureError
from . import memory, pinned
from .launches import allocate, launch, own
from .races.access_log import access_log, page_of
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
    """A KV cache is made so. NumPy's zeros take no memory until they are written."""
    dtype = dtype or torch.get_default_dtype()
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or current_stream().capture:
        return _empty(shape, dtype).zero_()
    zeros = memory.on_device(torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape))
    return own(zeros) if host_clocks.is_watching() else zeros


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    stream, waits = current_stream(), False
    to = memory.host_view(target) if target.is_cuda else target.detach()
    of = memory.host_view(source) if source.is_cuda else source.detach()
    if target.is_cuda != source.is_cuda and target.numel():
        if stream.capture and not non_blocking:
            raise CaptureError("a blocking copy between host and device")
        is_staged = (stream.capture or host_clocks.is_on) and not pinned.is_pinned(
            of if target.is_cuda else to
        )
        if stream.capture and is_staged:
            raise CaptureError("a copy between the device and host memory that is not pinned")
        # The driver has read pageable memory, or has filled it, by the time that it returns.
        of = of.clone() if is_staged and target.is_cuda else of
        waits = not non_blocking or bool(is_staged and source.is_cuda)
    launch(functools.partial(to.copy_, of))
    is_noted = (
        host_clocks.is_watching() and target.numel() and not (stream.capture or stream.is_late)
    )
    if is_noted and source.is_cuda and not target.is_cuda:
        access_log.note_destination(of.untyped_storage(), stream.lane, to.untyped_storage())
    if waits:
        stream.make_host_wait("a copy")
    return target


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if page := page_of(memory.host_storage(tensor)):
        page.recorded_for.add((os.getpid(), stream.stream_id))


def _to_copy(source: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    options.pop("pin_memory", None)
    target = _empty_like(source, **options)
    if non_blocking and target.is_cpu:
        pinned.pin(target)
    return target if target.is_meta else _copy(target, source, non_blocking)


def _copy_each(targets: list[Any], sources: list[Any], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def _resize(tensor: torch.Tensor, shape: list[int], memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == shape and memory_format is None:
        return tensor
    strides = _strides(*shape, memory_format=memory_format)
    offset = tensor.storage_offset()
    held = tensor.untyped_storage().nbytes() // tensor.itemsize - offset
    if memory.span_bytes(shape, strides, tensor.dtype) <= held * tensor.itemsize:
        return tensor.as_strided_(shape, strides, offset)
    grown = allocate(shape, strides, tensor.dtype)
    _copy(grown.as_strided([held], [1]), tensor.as_strided([held], [1]))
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
    """`copy.deepcopy` would ask the caching allocator."""
    if storage.device.type != "cuda":
        return clone(storage)
    return memory.tensor_in(storage, 0, [len(storage)], [1], torch.uint8).clone().untyped_storage()
