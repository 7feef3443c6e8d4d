"""Streams and events.

Kept: each thread has a current stream, a capture spreads to the streams that wait on it,
and the host may not wait for a capture. Under the race checker, so is what each has
waited for. Dropped: asynchrony. Work is done when its call returns, but for one stream that
may be made to run as late as its waits allow.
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
from ..stubs import StandIn
from . import device as card
from .memory import Pool
from .races import clocks
from .races.access_log import Site
from .races.clocks import host_clocks

_TorchStream: Any = torch.Stream
_CUDA_TYPE = 1
_numbers = itertools.count()
_every: list["Stream"] = []


@dataclass
class LateStream:
    """Its work waits until something waits for it."""

    number: int | None = None
    waiting: deque[tuple[int, Callable[[], object]]] = field(default_factory=deque)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def _owes(self, clock: clocks.Clock) -> bool:
        needed = clock.get((os.getpid(), self.number or 0), 0)
        return any(tick <= needed for tick, _ in list(self.waiting)[:1])

    def catch_up(self, clock: clocks.Clock) -> None:
        """A side thread is kept waiting for a while, so that the main one can get ahead."""
        patience = time.monotonic() + (threading.current_thread() is not threading.main_thread())
        while self._owes(clock) and time.monotonic() < patience:
            time.sleep(0.01)
        with self._lock, torch.inference_mode():
            while self._owes(clock):
                self.waiting.popleft()[1]()


late = LateStream()


def _host_learns(clock: clocks.Clock) -> None:
    if host_clocks.is_watching():
        clocks.join(host_clocks.thread.clock, clock)
        clocks.join(host_clocks.any_thread, clock)
    if late.number is not None:
        late.catch_up(clock)


@dataclass
class Capture:
    pool: Pool
    tape: list[tuple[Callable[[], object], Site | None]] = field(default_factory=list)
    streams: list["Stream"] = field(default_factory=list)

    def join(self, stream: "Stream") -> None:
        stream.capture = self
        self.streams.append(stream)

    def end(self) -> None:
        while self.streams:
            self.streams.pop().capture = None


class Event(StandIn):
    stands_for = "torch.cuda.Event"
    device = property(lambda self: card.current())
    _capture: Capture | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._clock: clocks.Clock = {}
        self._was_asked = False

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self._capture, self._was_asked = stream.capture, False
        self._clock = clocks.join(dict(stream.clock), host_clocks.thread.clock)

    def wait(self, stream: "Stream | None" = None) -> None:
        if self._is_captured():
            assert self._capture
            self._capture.join(stream or current_stream())
        clocks.join((stream or current_stream()).clock, self._clock)

    def synchronize(self) -> None:
        if self._is_captured():
            raise CaptureError("Event.synchronize")
        _host_learns(self._clock)

    def query(self) -> bool:
        if self._is_captured():
            raise CaptureError("Event.query")
        # Not done at the first asking, so that a caller who ignores the answer is found out.
        is_done = self._was_asked or clocks.covers(host_clocks.thread.clock, self._clock)
        self._was_asked = True
        if is_done:
            _host_learns(self._clock)
        return is_done

    def elapsed_time(self, end: "Event") -> float:
        return 0.0

    def _is_captured(self) -> bool:
        return bool(self._capture and self._capture.streams)


class Stream(_TorchStream, StandIn):
    stands_for = "torch.cuda.Stream"
    capture: Capture | None = None
    device = property(lambda self: card.current())

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        number = next(_numbers)
        return super().__new__(cls, stream_id=number, device_index=0, device_type=_CUDA_TYPE)

    def __init__(self, *args: Any, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id
        self._outer: list[Stream] = []
        self.clock: clocks.Clock = {}
        _every.append(self)

    @property
    def lane(self) -> clocks.Lane:
        return os.getpid(), self.cuda_stream

    @property
    def is_late(self) -> bool:
        return self.cuda_stream == late.number and host_clocks.is_watching()

    def tick(self) -> clocks.Clock:
        """Count one more launch, which comes after all that its thread knows to be done."""
        clocks.join(self.clock, host_clocks.thread.clock)[self.lane] = (
            self.clock.get(self.lane, 0) + 1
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
        if self.capture:
            raise CaptureError(operation)
        _host_learns(self.clock)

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


def set_stream(stream: Stream | None) -> None:
    _thread.stream = stream or _thread.stream


def _synchronize(device: object = None) -> None:
    current_stream().make_host_wait("synchronize")
    for stream in _every:
        _host_learns(stream.clock)


def _empty_cache() -> None:
    """Giving memory back to the driver waits for the device. There is taken to be some to give."""
    if not any(stream.capture for stream in _every):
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
