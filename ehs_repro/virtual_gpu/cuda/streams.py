"""Streams and events.

Kept: each thread has a current stream, a capture spreads to the streams that wait on it,
and the host may not wait for a capture. Dropped: asynchrony. Work is done when its call returns.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import CaptureError
from ..replacing import IfPresent, replace, returning
from .device import CUDA
from .memory import Pool

_TorchStream: Any = torch.Stream
_CUDA_TYPE = 1
_numbers = itertools.count()


@dataclass
class Capture:
    pool: Pool
    tape: list[Callable[[], object]] = field(default_factory=list)
    streams: list["Stream"] = field(default_factory=list)

    def join(self, stream: "Stream") -> None:
        stream.capture = self
        self.streams.append(stream)

    def end(self) -> None:
        while self.streams:
            self.streams.pop().capture = None


class Event:
    device = CUDA
    _capture: Capture | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: "Stream | None" = None) -> None:
        self._capture = (stream or current_stream()).capture

    def wait(self, stream: "Stream | None" = None) -> None:
        if self._is_captured():
            assert self._capture
            self._capture.join(stream or current_stream())

    def synchronize(self) -> None:
        if self._is_captured():
            raise CaptureError("Event.synchronize")

    def query(self) -> bool:
        if self._is_captured():
            raise CaptureError("Event.query")
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 0.0

    def _is_captured(self) -> bool:
        return bool(self._capture and self._capture.streams)


class Stream(_TorchStream):
    capture: Capture | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        number = next(_numbers)
        return super().__new__(cls, stream_id=number, device_index=0, device_type=_CUDA_TYPE)

    def __init__(self, *args: Any, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id
        self._outer: list[Stream] = []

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
    )
    replace(
        torch._C,
        _cuda_synchronize=_synchronize,
        _cuda_getCurrentRawStream=lambda index: current_stream().cuda_stream,
        _accelerator_getStream=IfPresent(lambda index: current_stream()),
        _accelerator_setStream=IfPresent(lambda stream: set_stream(stream)),
        _accelerator_synchronizeDevice=IfPresent(lambda index: _synchronize()),
    )
