"""A cooperative launch, whose programs wait for each other at barriers made of atomics.

In grid order the first would wait for ever. So each gets a thread, one runs at a time, and
every atomic operation gives the turn to the next.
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
    """Another program has raised, so this one might wait for ever."""


class _Turns:
    def __init__(self, programs: Sequence[Program]) -> None:
        self._queue = deque(programs)
        self._changed = threading.Condition()
        self.error: BaseException | None = None

    def _await_turn(self, program: Program) -> None:
        self._changed.wait_for(lambda: self._queue[0] == program)
        if self.error:
            raise _AbandonedError
        interpreter.interpreter_builder.set_grid_idx(*program)

    def give_way(self) -> None:
        program = self._queue[0]
        self._queue.rotate(-1)
        self._changed.notify_all()
        self._await_turn(program)

    def play(self, program: Program, kernel: Callable[[], object]) -> None:
        _thread.turns = self
        with self._changed, np.errstate(all="ignore"):
            try:
                self._await_turn(program)
                kernel()
            except BaseException as error:
                self.error = self.error or error
            self._queue.popleft()
            self._changed.notify_all()


class _Thread(threading.local):
    turns: _Turns | None = None


_thread = _Thread()


def run_together(kernel: Callable[[], object], programs: Sequence[Program]) -> None:
    turns = _Turns(programs)
    threads = [threading.Thread(target=turns.play, args=(each, kernel)) for each in programs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if turns.error:
        raise turns.error


def _then_give_way(atomic: Any, *args: Any, **kwargs: Any) -> Any:
    old = atomic(*args, **kwargs)
    if _thread.turns:
        _thread.turns.give_way()
    return old


def install() -> None:
    for name in ("create_atomic_rmw", "create_atomic_cas"):
        around(interpreter.InterpreterBuilder, name)(_then_give_way)
