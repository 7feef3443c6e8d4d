"""Vector clocks: for each stream, how much of its work is known to be done.

A thread learns that by waiting for the device, or from a thread that has waited.
"""

import collections
import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from ...replacing import around

Lane = tuple[int, int]
"""A process, and one of its streams."""
Clock = dict[Lane, int]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.clock: Clock = {}
        self.is_hidden = False


class HostClocks:
    """What the host's threads know to be done on the device."""

    def __init__(self) -> None:
        self.is_on = False
        self.thread = _ThreadState()
        self.any_thread: Clock = {}
        """What at least one thread has waited for."""

    def is_watching(self) -> bool:
        return self.is_on and not self.thread.is_hidden

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide this thread's reads and waits from the race checker, as an observer's must be."""
        before, self.thread.is_hidden = self.thread.is_hidden, True
        try:
            yield
        finally:
            self.thread.is_hidden = before


host_clocks = HostClocks()


def join(clock: Clock, other: Clock) -> Clock:
    for lane, tick in other.items():
        if tick > clock.get(lane, 0):
            clock[lane] = tick
    return clock


def covers(clock: Clock, other: Clock) -> bool:
    return all(clock.get(lane, 0) >= tick for lane, tick in other.items())


def _start(start: Any, new: Any) -> None:
    new.clock = dict(host_clocks.thread.clock)
    start(new)


def _begin(run: Any, own: Any) -> None:
    host_clocks.thread.clock = getattr(own, "clock", {})
    run(own)


def _after_waiting(wait: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
    value = wait(awaited, *args, **kwargs)
    join(host_clocks.thread.clock, getattr(awaited, "clock", {}))
    return value


def _before_telling(tell: Any, awaited: Any, *args: Any) -> Any:
    awaited.clock = dict(host_clocks.thread.clock)
    return tell(awaited, *args)


def _submit(submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    known = dict(host_clocks.thread.clock)

    def run() -> Any:
        host_clocks.thread.clock = known  # Not what an earlier task has taught this thread.
        return task(*args, **kwargs)

    return submit(pool, run)


def _put(put: Any, fifo: Any, item: Any) -> None:
    vars(fifo).setdefault("clocks", collections.deque()).append(dict(host_clocks.thread.clock))
    put(fifo, item)


def _get(get: Any, fifo: Any) -> Any:
    if clocks := getattr(fifo, "clocks", None):
        join(host_clocks.thread.clock, clocks.popleft())
    return get(fifo)


def install() -> None:
    host_clocks.is_on = True
    around(threading.Thread, "start")(_start)
    around(threading.Thread, "_bootstrap_inner")(_begin)
    around(futures.ThreadPoolExecutor, "submit")(_submit)
    around(queue.Queue, "_put")(_put)
    around(queue.Queue, "_get")(_get)
    around(futures.Future, "set_result")(_before_telling)
    around(futures.Future, "result")(_after_waiting)
    around(threading.Event, "set")(_before_telling)
    around(threading.Event, "wait")(_after_waiting)
    around(threading.Thread, "join")(_after_waiting)
