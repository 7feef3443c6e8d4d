"""Delays the connector's writer threads, to force the worst timing for a client.

Writers start only after the engine's step has returned, and the client tries to read between a
writer's file operations. This exposes a file that is readable before it is complete.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np
import torch

from ....virtual_gpu import RaceChecker, Role, declare_role, replace
from ... import blame
from ...process.event_log import emit

declare_role(__file__, Role.RELAY)

# The timeout for a task that never ends, or whose submitter waits for it without calling
# `Future.result`.
_TIMEOUT_SECONDS = 3
_MAX_PROFILED = 8
_IN_MEMORY = (str, list, dict, set, torch.Tensor, torch.UntypedStorage, np.ufunc, np.integer)
_MODULES_WITH_NO_FILES = ("builtins", "sys", "torch._C", "_ctypes")


def _may_touch_a_file(function: Any) -> bool:
    """Return False for a C function that is known not to access files."""
    if function.__module__ in _MODULES_WITH_NO_FILES or function is np.asarray:
        return False
    return not isinstance(getattr(function, "__self__", None), _IN_MEMORY)


@contextlib.contextmanager
def delay_writers(poll: Callable[[], None]) -> Iterator[None]:
    """Delay the thread-pool tasks that are submitted inside the block until the block ends.

    Those tasks are the connector's file writes. A task starts earlier if its result is requested,
    or after `_TIMEOUT_SECONDS` (3 s). In the first `_MAX_PROFILED` (8) tasks, `poll` is called
    after each C call that may have accessed a file, so that a client can try to read a half-written
    file. Nothing is delayed if the race checker already delays a CUDA stream.
    """
    # When the race checker delays a CUDA stream, that already holds the writers back, for longer.
    if RaceChecker.delays_a_stream():
        yield
        return
    held: list[tuple[threading.Event, futures.Future[Any]]] = []
    submit = futures.ThreadPoolExecutor.submit

    def after_a_call(frame: object, event: str, function: Any) -> None:
        if event == "c_return" and _may_touch_a_file(function):
            poll()

    def submit_held(pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        gate, is_profiled = threading.Event(), len(held) < _MAX_PROFILED

        def run() -> Any:
            gate.wait(_TIMEOUT_SECONDS)
            if is_profiled:
                sys.setprofile(after_a_call)
            try:
                return task(*args, **kwargs)
            finally:
                sys.setprofile(None)

        future = submit(pool, run)

        def result(timeout: float | None = None) -> Any:
            gate.set()
            return futures.Future.result(future, timeout)

        future.result = result  # type: ignore[method-assign]
        held.append((gate, future))
        return future

    replace(futures.ThreadPoolExecutor, submit=submit_held)
    try:
        yield
    finally:
        replace(futures.ThreadPoolExecutor, submit=submit)
        for gate, future in held:
            gate.set()
            _await(future)


def _await(future: "futures.Future[Any]") -> None:
    """Wait for a writer task, and log its exception as an event unless vLLM caused it.

    vLLM only logs a writer's exception and carries on. If ehs-repro or the machine caused the
    exception, the event keeps the missing file from being blamed on vLLM.
    """
    with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
        error = future.exception(_TIMEOUT_SECONDS)
        if error and (raised := blame.describe(error)).owner != "vllm":
            emit(raised)
