"""Repeats a case's set-up in each process that is started with `spawn` instead of `fork`.

A forked process inherits the patches, the observers and the other changes made to vLLM. A spawned
process is a new interpreter, so each set-up step is recorded here and runs again there, before any
of vLLM's own code. The steps travel through a pipe, because their arguments may hold secrets.
"""

import functools
import operator
import os
import pickle
from collections.abc import Callable
from multiprocessing import popen_spawn_posix
from typing import Any

from ... import virtual_gpu
from ...formats.events import Logged
from .. import blame
from . import event_log

_START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"

_steps: list[Callable[[], object]] = []


def choose_start_method() -> None:
    """Make vLLM fork on the virtual GPU and spawn on a real one, unless the user chose a method.

    Forking saves importing vLLM again, but a fork cannot use a real GPU once its parent has.
    """
    os.environ.setdefault(_START_METHOD_VARIABLE, "fork" if virtual_gpu.is_active() else "spawn")


def uses_spawn() -> bool:
    """Return True if a process that runs vLLM must be a new interpreter, and not a fork."""
    return os.environ.get(_START_METHOD_VARIABLE) == "spawn"


def set_up(step: Callable[..., object], *arguments: object) -> None:
    """Call `step(*arguments)` now, and again in each process that is spawned later.

    `step` must be a module-level function, and `arguments` must be picklable.
    """
    step(*arguments)
    repeat_when_spawned(step, *arguments)


def repeat_when_spawned(step: Callable[..., object], *arguments: object) -> None:
    """Call `step(*arguments)` in each process that is spawned later, but not in this one."""
    _send_steps_when_spawning()
    _steps.append(functools.partial(step, *arguments))


def pickled_steps() -> list[bytes]:
    """Return the steps so far, for `run_steps` in a new interpreter.

    Each step is pickled separately, because unpickling a step imports its module, which may be
    possible only after the earlier steps have run.
    """
    return [pickle.dumps(step) for step in _steps]


def run_steps(steps: list[bytes]) -> None:
    """Run the steps of the parent process, and pass them on to the processes that this one spawns.

    If a step raises, the exception is logged so that vLLM is not blamed for the process's exit.
    """
    try:
        for step in steps:
            set_up(pickle.loads(step))
    except Exception as error:
        event_log.emit(Logged(raised=blame.describe_harness_error(error), is_refusal=False))
        raise


class _Steps:
    """An object that runs this process's steps in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return run_steps, (pickled_steps(),)


class _ProcessAfterSteps:
    """Wraps a `multiprocessing.Process`, so that unpickling runs the steps and then yields it.

    The steps go first, because the process's arguments are instances of vLLM's classes, which a fix
    may redefine.
    """

    def __init__(self, process: Any) -> None:
        self._process, self._name = process, process.name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Steps(), self._process), 1)


@functools.cache
def _send_steps_when_spawning() -> None:
    @virtual_gpu.around(popen_spawn_posix.Popen, "_launch")
    def launch(original: Any, popen: Any, process: Any) -> None:
        original(popen, _ProcessAfterSteps(process))
