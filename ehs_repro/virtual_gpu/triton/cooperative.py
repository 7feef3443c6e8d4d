"""Runs cooperative launches, whose programs wait for each other at barriers built from atomics.

If the programs ran one after another, the first would wait forever. So each program gets a thread,
only one thread runs at a time, and every atomic operation switches to the next thread.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from triton.runtime import interpreter

from ..replacing import around

Program = tuple[int, ...]


class _AbandonedError(Exception):
    """Raised in a Triton program after another program of the same cooperative launch has failed.

    The program could otherwise wait forever at a barrier that the failed one never reaches.
    """


class _Scheduler:
    """Runs the Triton programs of a cooperative launch in turn, each on its own thread."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._queue = deque(programs)
        self._changed = threading.Condition()
        self.error: BaseException | None = None

    def _await_turn(self, program: Program) -> None:
        self._changed.wait_for(lambda: self._queue[0] == program)
        if self.error:
            raise _AbandonedError
        interpreter.interpreter_builder.set_grid_idx(*program)

    def yield_turn(self) -> None:
        """Move the current program to the back of the queue, and block until its next turn."""
        program = self._queue[0]
        self._queue.rotate(-1)
        self._changed.notify_all()
        self._await_turn(program)

    def run_program(self, program: Program, kernel: Callable[[], object]) -> None:
        """Run `kernel` for the grid index `program` on the calling thread, once it has its turn.

        If it is the first program of the launch to raise, the exception is stored in `self.error`.
        """
        _thread.scheduler = self
        with self._changed, np.errstate(all="ignore"):
            try:
                self._await_turn(program)
                kernel()
            except BaseException as error:
                self.error = self.error or error
            self._queue.popleft()
            self._changed.notify_all()


class _Thread(threading.local):
    scheduler: _Scheduler | None = None


_thread = _Thread()


def run_together(kernel: Callable[[], object], programs: Sequence[Program]) -> None:
    """Run `kernel` for each grid index in `programs`, switching programs at each atomic operation.

    The first exception that any program raises is raised again here.
    """
    scheduler = _Scheduler(programs)
    threads = [
        threading.Thread(target=scheduler.run_program, args=(each, kernel)) for each in programs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if scheduler.error:
        raise scheduler.error


def _atomic_then_yield(atomic: Any, *args: Any, **kwargs: Any) -> Any:
    """Perform an atomic operation and then, in a cooperative launch, let the next program run."""
    old = atomic(*args, **kwargs)
    if _thread.scheduler:
        _thread.scheduler.yield_turn()
    return old


def install() -> None:
    for name in ("create_atomic_rmw", "create_atomic_cas"):
        around(interpreter.InterpreterBuilder, name)(_atomic_then_yield)
