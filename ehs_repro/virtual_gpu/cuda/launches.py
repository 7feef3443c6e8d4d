"""Kernel launches and allocations. A launch runs at once, or is recorded by a graph capture."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import CudaError
from . import memory
from .races import clocks
from .races.access_log import (
    Ownership,
    Site,
    Work,
    access_log,
    allocation_record_of,
    caller,
    create_allocation_record,
)
from .races.clocks import host_clocks
from .races.watcher import AccessWatcher
from .streams import current_stream, delayed_stream

_dummy_conditions: list[Callable[[], bool]] = []
_running = threading.local()


def launch(kernel: Callable[[], object], costly: bool = False) -> None:
    """Run `kernel` on the current stream, or record it if that stream is capturing.

    `kernel` must refer to host views (CPU tensors that share a CUDA tensor's bytes) and not to CUDA
    tensors, so that a graph keeps addresses and does not keep the tensors alive. A `costly` kernel
    is skipped during vLLM's dummy batches at start-up, whose results vLLM discards.
    """
    if capture := current_stream().capture:
        capture.recorded_launches.append((kernel, caller() if host_clocks.is_on else None))
    elif not (costly and in_dummy_batch()):
        run(kernel)


def run(kernel: Callable[[], object], site: Site | None = None) -> None:
    """Run `kernel` now, or queue it if `RaceChecker.delay_stream` has delayed the current stream.

    If the race checker is on, the kernel's accesses are logged under `site`, the source line of the
    launch. The default is the caller's line.
    """
    if not host_clocks.is_watching():
        # The harness's own reads must see this stream's queued work as finished.
        if delayed_stream.waiting:
            delayed_stream.catch_up(current_stream().clock)
        kernel()
    elif (stream := current_stream()).is_delayed:
        delayed_stream.waiting.append((stream.tick()[stream.stream_key], kernel))
    else:
        _running.work = work = begin_work(site)
        with AccessWatcher(work):
            kernel()


def begin_work(site: Site | None = None) -> Work:
    """Count a new launch on the current stream, and return its `Work` for the race checker.

    A `Work` holds the launch's source line (`site`, by default the caller's line), its vector clock
    and its stream. If this stream has waited for launches that `RaceChecker.delay_stream` held
    back, those launches are run first.
    """
    stream = current_stream()
    if delayed_stream.waiting:
        delayed_stream.catch_up(stream.clock)
    return Work(site or caller(), stream.tick(), stream.stream_key)


def running_work() -> Work | None:
    """Return the race checker's `Work` (source line and clock) for this thread's running launch.

    Kernels that access memory without torch operators, such as Triton kernels, need it to log their
    own accesses. Return None if accesses must not be logged: the checker is off, the harness has
    suspended it for this thread, or `RaceChecker.delay_stream` is holding back a stream.
    """
    return (
        getattr(_running, "work", None)
        if host_clocks.is_watching() and delayed_stream.number is None
        else None
    )


def track_allocation(tensor: torch.Tensor, site: Site | None = None) -> torch.Tensor:
    """Tell the race checker that the current stream has allocated `tensor`, and return the tensor.

    This reports a race if the tensor could reuse freed memory that another stream still uses.
    `site` is the source line of the allocation, by default the caller's line.
    """
    storage, stream = tensor.untyped_storage(), current_stream()
    work = Work(
        site or caller(), clocks.join(stream.clock, host_clocks.thread.clock), stream.stream_key
    )
    access_log.note_allocation(work, storage.nbytes())
    create_allocation_record(storage.host, work.site)
    storage.ownership = Ownership(stream.stream_key, storage.host)
    return tensor


@contextlib.contextmanager
def dummy_batches(condition: Callable[[], bool]) -> Iterator[None]:
    """Within this context, skip slow kernels whenever `condition()` is true.

    Slow kernels are those launched with `costly=True`, such as attention. The condition must be
    true only while vLLM runs a start-up dummy batch, whose results it discards.
    """
    _dummy_conditions.append(condition)
    try:
        yield
    finally:
        _dummy_conditions.pop()


def in_dummy_batch() -> bool:
    """Return True if vLLM is running a start-up dummy batch, whose results it discards.

    The condition that was given to the innermost `dummy_batches` context decides.
    """
    return bool(_dummy_conditions) and _dummy_conditions[-1]()


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_output: bool = False
) -> torch.Tensor:
    """Return an uninitialized CUDA tensor, from the graph's memory pool during a capture.

    New memory is filled with poison values, such as NaN, so that a read before a write shows up. It
    is zeroed instead in two cases: in a dummy batch, and for an operator's output (`is_output`)
    during a capture, because vLLM's tests expect zeros there before the first replay.
    """
    if capture := current_stream().capture:
        tensor = capture.pool.allocate(shape, strides, dtype, is_output)
        if host_clocks.is_on and not allocation_record_of(block := memory.host_storage(tensor)):
            create_allocation_record(block, caller())
        return tensor
    # A dummy batch gets zeroed memory. Its costly kernels are skipped, and would otherwise leave
    # poison values where a real GPU leaves valid numbers.
    storage = memory.new_block(memory.span_bytes(shape, strides, dtype), dtype, in_dummy_batch())
    tensor = memory.tensor_in(memory.device_storage(storage), 0, shape, strides, dtype)
    return track_allocation(tensor) if host_clocks.is_watching() else tensor


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that Dynamo does not trace it and torch function modes do not see inside.

    A compiled kernel is opaque to both in the same way.
    """

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return torch._dynamo.disable(hidden)


def device_mismatch_error(what: str) -> CudaError:
    """Return torch's error for mixing CPU and CUDA tensors in the operator named `what`."""
    return CudaError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"cuda:0 and cpu! (in {what})"
    )


def launch_on_host(
    kernel: Callable[..., object], *args: Any, costly: bool = False, **kwargs: Any
) -> None:
    """Launch `kernel`, a function of CPU tensors, as one kernel on the current stream.

    Each CUDA tensor argument is replaced by a CPU view of the same bytes. A CPU tensor argument
    raises CudaError. A `costly` kernel is skipped during vLLM's dummy batches at start-up.
    """

    def to_host_view(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            raise device_mismatch_error(kernel.__name__.lstrip("_"))
        return memory.host_view(value)

    named = {name: to_host_view(value) for name, value in kwargs.items()}
    launch(functools.partial(kernel, *map(to_host_view, args), **named), costly)
