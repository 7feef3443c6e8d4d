"""CUDA streams and events.

As in CUDA, each thread has a current stream, a stream joins a capture by waiting on it, and the
host may not wait for a stream that is capturing. With the race checker on, each stream also tracks
which launches it has waited for.

Unlike in CUDA, nothing is asynchronous: a launch has finished when its call returns. The exception
is one stream that can be delayed, so that its launches run as late as the waits allow.
"""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import CaptureError
from ..replacing import IfPresent, replace, returning
from ..stubs import Stub
from . import device as gpu
from .memory import Pool
from .races import clocks
from .races.access_log import Site
from .races.clocks import host_clocks

_TorchStream: Any = torch.Stream
_CUDA_TYPE = 1
_numbers = itertools.count()
_all_streams: list["Stream"] = []


@dataclass
class DelayedStream:
    """Queues the launches of one chosen stream until something waits for them.

    `RaceChecker.delay_stream` uses this to make the two accesses of a race run in the harmful
    order.
    """

    number: int | None = None
    """The number of the delayed stream, or None if no stream is delayed."""
    waiting: deque[tuple[int, Callable[[], object]]] = field(default_factory=deque)
    """The queued kernels, each with its launch number on the stream."""
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def _has_due_launch(self, clock: clocks.Clock) -> bool:
        """Return True if the oldest queued launch must run now.

        It must once the vector clock `clock` counts it as finished, which means that a stream or a
        thread has waited for it.
        """
        needed = clock.get((os.getpid(), self.number or 0), 0)
        return any(tick <= needed for tick, _ in list(self.waiting)[:1])

    def catch_up(self, clock: clocks.Clock) -> None:
        """Run the delayed stream's queued launches that a stream or thread is waiting for.

        `clock` is the waiter's vector clock, which counts those launches as finished. A background
        thread first sleeps for up to a second, or until another thread has run them. Meanwhile the
        main thread can make the other access of a race before the delayed launches run.
        """
        deadline = time.monotonic() + (threading.current_thread() is not threading.main_thread())
        while self._has_due_launch(clock) and time.monotonic() < deadline:
            time.sleep(0.01)
        with self._lock, torch.inference_mode():
            while self._has_due_launch(clock):
                self.waiting.popleft()[1]()


delayed_stream = DelayedStream()


def _record_host_wait(clock: clocks.Clock) -> None:
    """Tell the race checker that this thread has waited for some kernel launches.

    The vector clock `clock` gives the number of those launches on each stream. Any of them that
    `RaceChecker.delay_stream` has held back are run now.
    """
    if host_clocks.is_watching():
        clocks.join(host_clocks.thread.clock, clock)
        clocks.join(host_clocks.any_thread, clock)
    if delayed_stream.number is not None:
        delayed_stream.catch_up(clock)


@dataclass
class Capture:
    """A graph capture: its memory pool, its recorded launches and the streams that take part."""

    pool: Pool
    recorded_launches: list[tuple[Callable[[], object], Site | None]] = field(default_factory=list)
    streams: list["Stream"] = field(default_factory=list)

    def join(self, stream: "Stream") -> None:
        stream.capture = self
        self.streams.append(stream)

    def end(self) -> None:
        while self.streams:
            self.streams.pop().capture = None


class Event(Stub):
    """Replaces torch.cuda.Event. Recording an event stores the vector clock of the stream."""

    stands_for = "torch.cuda.Event"
    device = property(lambda self: gpu.current())
    _capture: Capture | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._clock: clocks.Clock = {}
        self._was_queried = False

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self._capture, self._was_queried = stream.capture, False
        self._clock = clocks.join(dict(stream.clock), host_clocks.thread.clock)

    def wait(self, stream: "Stream | None" = None) -> None:
        if self._is_captured():
            assert self._capture
            self._capture.join(stream or current_stream())
        clocks.join((stream or current_stream()).clock, self._clock)

    def synchronize(self) -> None:
        if self._is_captured():
            raise CaptureError("Event.synchronize")
        _record_host_wait(self._clock)

    def query(self) -> bool:
        if self._is_captured():
            raise CaptureError("Event.query")
        # The first query returns False unless this thread has already waited. That exposes a caller
        # that ignores the result.
        is_done = self._was_queried or clocks.covers(host_clocks.thread.clock, self._clock)
        self._was_queried = True
        if is_done:
            _record_host_wait(self._clock)
        return is_done

    def elapsed_time(self, end: "Event") -> float:
        return 0.0

    def _is_captured(self) -> bool:
        """Return True if this event was recorded in a capture that has not ended yet."""
        return bool(self._capture and self._capture.streams)


class Stream(_TorchStream, Stub):
    """Replaces torch.cuda.Stream. Holds the stream's vector clock and its active capture."""

    stands_for = "torch.cuda.Stream"
    capture: Capture | None = None
    device = property(lambda self: gpu.current())

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        number = next(_numbers)
        return super().__new__(cls, stream_id=number, device_index=0, device_type=_CUDA_TYPE)

    def __init__(self, *args: Any, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id
        self._outer: list[Stream] = []
        self.clock: clocks.Clock = {}
        _all_streams.append(self)

    @property
    def stream_key(self) -> clocks.StreamKey:
        """The (process id, stream number) pair that identifies this stream to the race checker."""
        return os.getpid(), self.cuda_stream

    @property
    def is_delayed(self) -> bool:
        return self.cuda_stream == delayed_stream.number and host_clocks.is_watching()

    def tick(self) -> clocks.Clock:
        """Count a new launch on this stream, and return the stream's vector clock.

        The launch is ordered after all work that the launching thread has waited for.
        """
        clocks.join(self.clock, host_clocks.thread.clock)[self.stream_key] = (
            self.clock.get(self.stream_key, 0) + 1
        )
        return self.clock

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return (0, -3)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.make_host_wait("Stream.synchronize")

    def query(self) -> bool:
        self.make_host_wait("Stream.query")
        return True

    def is_capturing(self) -> bool:
        return self.capture is not None

    def make_host_wait(self, operation: str) -> None:
        """Make the calling thread wait for this stream, as `operation` would on a GPU.

        Raise CaptureError, naming `operation`, if the stream is capturing a graph.
        """
        if self.capture:
            raise CaptureError(operation)
        _record_host_wait(self.clock)

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())


DEFAULT = Stream()


class _Thread(threading.local):
    stream = DEFAULT


_thread = _Thread()


def current_stream(device: object = None) -> Stream:
    return _thread.stream


def stream_with_handle(handle: int) -> Stream:
    """Return the stream whose `cuda_stream` attribute is `handle`."""
    return next(stream for stream in _all_streams if stream.cuda_stream == handle)


def set_stream(stream: Stream | None) -> None:
    _thread.stream = stream or _thread.stream


def _synchronize(device: object = None) -> None:
    current_stream().make_host_wait("synchronize")
    for stream in _all_streams:
        _record_host_wait(stream.clock)


def _empty_cache() -> None:
    """Implement `empty_cache` as a device synchronization, except during a capture.

    The real function waits for the device only if it has memory to return to the driver. The
    virtual GPU assumes that it always has.
    """
    if not any(stream.capture for stream in _all_streams):
        _synchronize()


def install() -> None:
    replace(torch, Event=IfPresent(Event), Stream=Stream)
    for module in (torch.cuda, torch.cuda.streams):
        replace(module, Event=Event, Stream=Stream)
    replace(
        torch.cuda,
        current_stream=current_stream,
        default_stream=returning(DEFAULT),
        set_stream=set_stream,
        _sleep=returning(None),
        empty_cache=_empty_cache,
    )
    if hasattr(torch, "accelerator"):
        replace(torch.accelerator, empty_cache=IfPresent(_empty_cache))
    replace(
        torch._C,
        _cuda_synchronize=_synchronize,
        _cuda_getCurrentRawStream=lambda index: current_stream().cuda_stream,
        _accelerator_getStream=IfPresent(lambda index: current_stream()),
        _accelerator_setStream=IfPresent(lambda stream: set_stream(stream)),
        _accelerator_synchronizeDevice=IfPresent(lambda index: _synchronize()),
    )
