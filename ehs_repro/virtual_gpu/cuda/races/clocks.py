"""Vector clocks, which count how many of each stream's launches are known to have finished.

Each host thread has a clock. It advances when the thread waits for the device, or when it
synchronizes with another thread through a queue, future, event or thread start.
"""

import collections
import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from ...replacing import around, replace

StreamKey = tuple[int, int]
"""Identifies a stream across processes: the process id and the stream's number."""
Clock = dict[StreamKey, int]
"""For each stream, the number of its launches that are known to have finished."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.clock: Clock = {}
        self.is_hidden = False


class HostClocks:
    """The vector clocks of the host's threads, and the flag that enables the race checker."""

    def __init__(self) -> None:
        self.is_on = False
        self.thread = _ThreadState()
        self.any_thread: Clock = {}
        """The launches that at least one thread has waited for."""

    def is_watching(self) -> bool:
        """Return True if the race checker is on and `hidden()` has not paused it in this thread."""
        return self.is_on and not self.thread.is_hidden

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide this thread's accesses and waits from the race checker within the context.

        The harness uses this when it inspects vLLM's tensors, so that its own reads neither cause
        nor mask a race.
        """
        before, self.thread.is_hidden = self.thread.is_hidden, True
        try:
            yield
        finally:
            self.thread.is_hidden = before


host_clocks = HostClocks()


def join(clock: Clock, other: Clock) -> Clock:
    """Advance `clock` in place to the element-wise maximum of both clocks, and return it."""
    for stream_key, tick in other.items():
        if tick > clock.get(stream_key, 0):
            clock[stream_key] = tick
    return clock


def covers(clock: Clock, other: Clock) -> bool:
    """Return True if the vector clock `clock` counts at least as many launches as `other` does.

    The counts are compared for each stream separately.
    """
    return all(clock.get(stream_key, 0) >= tick for stream_key, tick in other.items())


def _adopt_clock(run: Any, thread: Any) -> None:
    """Wrap a new thread's entry point, so that it begins with the vector clock of its starter."""
    host_clocks.thread.clock = getattr(thread, "clock", {})
    run(thread)


def _wait_and_merge_clock(wait: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap Future.result, Event.wait or Thread.join, to merge the awaited object's vector clock.

    Every launch that the object's clock counts as finished is then finished for this thread too.
    A wait that times out orders nothing, so it merges nothing.
    """
    value = wait(awaited, *args, **kwargs)
    if isinstance(awaited, threading.Thread):
        timed_out = awaited.is_alive()
    else:  # Future.result raises an exception when it times out.
        timed_out = isinstance(awaited, threading.Event) and not value
    if not timed_out:
        join(host_clocks.thread.clock, getattr(awaited, "clock", {}))
    return value


def _poll_and_merge_clock(done: Any, future: Any) -> bool:
    """Wrap Future.done. Seeing that a task is done orders this thread after it, as a wait does."""
    if is_done := done(future):
        join(host_clocks.thread.clock, getattr(future, "clock", {}))
    return is_done


def _store_clock_and_signal(signal: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap a Future's setters, Event.set or Thread.start, to store this thread's vector clock.

    The waiters, or the new thread, read that copy from the object.
    """
    awaited.clock = dict(host_clocks.thread.clock)
    return signal(awaited, *args, **kwargs)


def _submit(submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap ThreadPoolExecutor.submit, so that the task runs with the submitter's vector clock."""
    known = dict(host_clocks.thread.clock)

    def run() -> Any:
        # The clock is replaced, not merged, so that the waits of an earlier task on this pool
        # thread do not count for this task.
        host_clocks.thread.clock = known
        return task(*args, **kwargs)

    return submit(pool, run)


def _put(put: Any, fifo: Any, item: Any) -> None:
    """Wrap Queue._put, to queue the sending thread's vector clock along with the item."""
    vars(fifo).setdefault("clocks", collections.deque()).append(dict(host_clocks.thread.clock))
    put(fifo, item)


def _get(get: Any, fifo: Any) -> Any:
    """Wrap Queue._get, to merge the sending thread's vector clock into this thread's clock."""
    if clocks := getattr(fifo, "clocks", None):
        join(host_clocks.thread.clock, clocks.popleft())
    return get(fifo)


class _SimpleQueue(queue.SimpleQueue[Any]):
    """Replaces queue.SimpleQueue, to pass the sending thread's vector clock along with each item.

    The original is written in C, so its methods cannot be wrapped.
    """

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put((dict(host_clocks.thread.clock), item))

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        clock, item = super().get(block, timeout)
        join(host_clocks.thread.clock, clock)
        return item

    def get_nowait(self) -> Any:
        return self.get(block=False)


def install() -> None:
    """Turn the race checker on, and make threads, queues, futures and events pass vector clocks.

    When one thread waits for another, it then inherits that thread's waits for the GPU.
    """
    host_clocks.is_on = True
    around(threading.Thread, "start")(_store_clock_and_signal)
    around(threading.Thread, "_bootstrap_inner")(_adopt_clock)
    around(futures.ThreadPoolExecutor, "submit")(_submit)
    around(queue.Queue, "_put")(_put)
    around(queue.Queue, "_get")(_get)
    replace(queue, SimpleQueue=_SimpleQueue)
    around(futures.Future, "set_result")(_store_clock_and_signal)
    around(futures.Future, "set_exception")(_store_clock_and_signal)
    around(futures.Future, "done")(_poll_and_merge_clock)
    around(futures.Future, "result")(_wait_and_merge_clock)
    around(threading.Event, "set")(_store_clock_and_signal)
    around(threading.Event, "wait")(_wait_and_merge_clock)
    around(threading.Thread, "join")(_wait_and_merge_clock)
