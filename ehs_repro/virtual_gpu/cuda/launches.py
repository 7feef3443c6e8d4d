"""Where all work reaches the device: it runs now, or a capture records it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import CudaError
from . import memory
from .races import clocks
from .races.access_log import Ownership, Site, Work, access_log, caller, open_page, page_of
from .races.clocks import host_clocks
from .races.watcher import Watcher
from .streams import current_stream, late

_dummy_conditions: list[Callable[[], bool]] = []
_running = threading.local()


def launch(kernel: Callable[[], object], costly: bool = False) -> None:
    """`kernel` holds host views only, so that a graph keeps addresses and not tensors."""
    if capture := current_stream().capture:
        capture.tape.append((kernel, caller() if host_clocks.is_on else None))
    elif not (costly and in_dummy_batch()):
        run(kernel)


def run(kernel: Callable[[], object], site: Site | None = None) -> None:
    if not host_clocks.is_watching():
        if late.waiting:  # An observer sees the stream's work as done.
            late.catch_up(current_stream().clock)
        kernel()
    elif (stream := current_stream()).is_late:
        late.waiting.append((stream.tick()[stream.lane], kernel))
    else:
        _running.work = work = begin(site)
        with Watcher(work):
            kernel()


def begin(site: Site | None = None) -> Work:
    """Under the race checker, one piece of work on the current stream."""
    stream = current_stream()
    if late.waiting:
        late.catch_up(stream.clock)
    return Work(site or caller(), stream.tick(), stream.lane)


def running_work() -> Work | None:
    """For a kernel that touches memory by other means than torch."""
    return (
        getattr(_running, "work", None)
        if host_clocks.is_watching() and late.number is None
        else None
    )


def own(tensor: torch.Tensor, site: Site | None = None) -> torch.Tensor:
    """A new allocation belongs to the stream that is current."""
    storage, stream = tensor.untyped_storage(), current_stream()
    work = Work(site or caller(), clocks.join(stream.clock, host_clocks.thread.clock), stream.lane)
    access_log.note_allocation(work, storage.nbytes())
    open_page(storage.host, work.site)
    storage.ownership = Ownership(stream.lane, storage.host)
    return tensor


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


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_output: bool = False
) -> torch.Tensor:
    """An output that a capture has not computed is zeros if it is new, as vLLM's tests expect."""
    if capture := current_stream().capture:
        tensor = capture.pool.allocate(shape, strides, dtype, is_output)
        if host_clocks.is_on and not page_of(block := memory.host_storage(tensor)):
            open_page(block, caller())
        return tensor
    # In a dummy batch, a skipped kernel would leave poison where a GPU leaves numbers.
    storage = memory.new_block(memory.span_bytes(shape, strides, dtype), dtype, in_dummy_batch())
    tensor = memory.tensor_in(memory.device_storage(storage), 0, shape, strides, dtype)
    return own(tensor) if host_clocks.is_watching() else tensor


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide it from Dynamo and from torch's function modes, as a compiled kernel is hidden."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return torch._dynamo.disable(hidden)


def wrong_side(what: str) -> CudaError:
    return CudaError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"cuda:0 and cpu! (in {what})"
    )


def launch_on_host(
    kernel: Callable[..., object], *args: Any, costly: bool = False, **kwargs: Any
) -> None:
    """Launch a function of host tensors on the bytes of these device tensors."""

    def lowered(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            raise wrong_side(kernel.__name__.lstrip("_"))
        return memory.host_view(value)

    named = {name: lowered(value) for name, value in kwargs.items()}
    launch(functools.partial(kernel, *map(lowered, args), **named), costly)
