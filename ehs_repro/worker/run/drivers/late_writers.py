"""Forces the order that is worst for a client: writers start late, and the client is instant."""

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

# For a task that its submitter awaits by other means than its result, or that never ends.
_PATIENCE_SECONDS = 3
_MOST_FOLLOWED = 8
_IN_MEMORY = (str, list, dict, set, torch.Tensor, torch.UntypedStorage, np.ufunc, np.integer)
_MODULES_WITH_NO_FILES = ("builtins", "sys", "torch._C", "_ctypes")


def _may_touch_a_file(function: Any) -> bool:
    if function.__module__ in _MODULES_WITH_NO_FILES or function is np.asarray:
        return False
    return not isinstance(getattr(function, "__self__", None), _IN_MEMORY)


@contextlib.contextmanager
def writers_held(look: Callable[[], None]) -> Iterator[None]:
    """A pool's tasks start only after the block, and `look` follows the first few's calls."""
    if RaceChecker.delays_a_stream():  # Then the stream holds them, and for longer.
        yield
        return
    held: list[tuple[threading.Event, futures.Future[Any]]] = []
    submit = futures.ThreadPoolExecutor.submit

    def after_a_call(frame: object, event: str, function: Any) -> None:
        if event == "c_return" and _may_touch_a_file(function):
            look()

    def submit_held(pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        gate, is_followed = threading.Event(), len(held) < _MOST_FOLLOWED

        def run() -> Any:
            gate.wait(_PATIENCE_SECONDS)
            if is_followed:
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
    """vLLM only logs a writer's error. If it is not vLLM's, a missing file proves nothing."""
    with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
        error = future.exception(_PATIENCE_SECONDS)
        if error and (raised := blame.describe(error)).owner != "vllm":
            emit(raised)
