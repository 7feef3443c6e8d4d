"""Where all work reaches the device: it runs now, or a capture records it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import memory
from .streams import current_stream

_dummy_conditions: list[Callable[[], bool]] = []


def launch(kernel: Callable[[], object], costly: bool = False) -> None:
    """`kernel` holds host views only, so that a graph keeps addresses and not tensors."""
    if capture := current_stream().capture:
        capture.tape.append(kernel)
    elif not (costly and in_dummy_batch()):
        kernel()


@contextlib.contextmanager
def dummy_batches(condition: Callable[[], bool]) -> Iterator[None]:
    """While `condition` holds, results will be thrown away, so costly kernels do not run."""
    _dummy_conditions.append(condition)
    try:
        yield
    finally:
        _dummy_conditions.pop()


def in_dummy_batch() -> bool:
    return bool(_dummy_conditions) and _dummy_conditions[-1]()


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if capture := current_stream().capture:
        return capture.pool.allocate(shape, strides, dtype)
    storage = memory.poisoned(memory.span_bytes(shape, strides, dtype), dtype)
    if in_dummy_batch():  # A skipped kernel would leave poison where a GPU leaves numbers.
        storage.fill_(0)
    return memory.tensor_in(memory.device_storage(storage), 0, shape, strides, dtype)


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide it from Dynamo and from torch's function modes, as a compiled kernel is hidden."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return torch._dynamo.disable(hidden)


def wrong_side(what: str) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"cuda:0 and cpu! (in {what})"
    )


def launch_on_views(
    kernel: Callable[..., object], *args: Any, costly: bool = False, **kwargs: Any
) -> None:
    """Launch a function of host tensors on the bytes of these device tensors."""

    def lowered(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            raise wrong_side(kernel.__name__.lstrip("_"))
        return memory.on_host(value)

    named = {name: lowered(value) for name, value in kwargs.items()}
    launch(functools.partial(kernel, *map(lowered, args), **named), costly)
