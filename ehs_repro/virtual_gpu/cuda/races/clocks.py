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

is_on = False
any_thread: Clock = {}
"""What at least one thread has waited for."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clock: Clock = {}
        self.is_unseen = False


thread = _Thread()


def is_watching() -> bool:
    return is_on and not thread.is_unseen


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For an observer, whose reads are no accesses and whose waits would hide a race."""
    before, thread.is_unseen = thread.is_unseen, True
    try:
        yield
    finally:
        thread.is_unseen = before


def join(clock: Clock, other: Clock) -> Clock:
    for lane, tick in other.items():
        if tick > clock.get(lane, 0):
            clock[lane] = tick
    return clock


def covers(clock: Clock, other: Clock) -> bool:
    return all(clock.get(lane, 0) >= tick for lane, tick in other.items())


def _start(start: Any, new: Any) -> None:
    new.clock = dict(thread.clock)
    start(new)


def _begin(run: Any, own: Any) -> None:
    thread.clock = getattr(own, "clock", {})
    run(own)


def _after_waiting(wait: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
    value = wait(awaited, *args, **kwargs)
    join(thread.clock, getattr(awaited, "clock", {}))
    return value


def _before_telling(tell: Any, awaited: Any, *args: Any) -> Any:
    awaited.clock = dict(thread.clock)
    return tell(awaited, *args)


def _submit(submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    known = dict(thread.clock)

    def run() -> Any:
        thread.clock = known  # Not what an earlier task has taught this thread.
        return task(*args, **kwargs)

    return submit(pool, run)


def _put(put: Any, fifo: Any, item: Any) -> None:
    vars(fifo).setdefault("clocks", collections.deque()).append(dict(thread.clock))
    put(fifo, item)


def _get(get: Any, fifo: Any) -> Any:
    if clocks := getattr(fifo, "clocks", None):
        join(thread.clock, clocks.popleft())
    return get(fifo)


def install() -> None:
    global is_on
    is_on = True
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
