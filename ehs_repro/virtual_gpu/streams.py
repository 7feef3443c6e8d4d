"""Streams and events.

Kept: the API, and that the host may not wait for the device during a capture.
Dropped: asynchrony. Work is done when its call returns, so no stream race shows.
"""

from typing import Any

import torch

from .graphs import refuse_while_capturing
from .stand_in import replace, returning


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: object = None) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        refuse_while_capturing("Event.synchronize")

    def query(self) -> bool:
        refuse_while_capturing("Event.query")
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 0.0


class Stream:
    device = torch.device("cpu")
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        refuse_while_capturing("Stream.synchronize")

    def query(self) -> bool:
        refuse_while_capturing("Stream.query")
        return True

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def install() -> None:
    default = Stream()
    for module in (torch, torch.cuda):
        replace(module, Event=Event, Stream=Stream)
    for module in (torch.cuda, getattr(torch, "accelerator", torch.cuda)):
        replace(
            module,
            current_stream=returning(default),
            set_stream=returning(None),
            synchronize=lambda device=None: refuse_while_capturing("synchronize"),
        )
    replace(torch.cuda, default_stream=returning(default), stream=lambda stream: stream or default)
    replace(torch.cuda.nvtx, range_push=returning(0), range_pop=returning(0))
    replace(torch.Tensor, record_stream=returning(None))
