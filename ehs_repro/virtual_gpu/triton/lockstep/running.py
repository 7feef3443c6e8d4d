"""Splits a grid into the groups of programs that take the same branches."""

import warnings
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter

from ...fast_paths import uses_fast_path
from . import programs
from .accesses import Accesses

Program = Callable[[], object]
_FEWEST, _MOST = 3, 64
"""With fewer, a split costs more than is saved. With more, blocks outgrow the processor's cache."""
_refusing: set[str] = set()


class LockstepWarning(RuntimeWarning):
    """A correct kernel raised in lockstep: `shapes` lacks an operation, or should refuse it."""


def one_by_one(program: Program, places: Any) -> None:
    for place in places.tolist():
        interpreter.interpreter_builder.set_grid_idx(*place)
        program()


def _side_by_side(program: Program, places: Any) -> None:
    """If it raises, memory is as it was."""
    usual, interpreter._interpreter = interpreter._interpreter, (accesses := Accesses())
    interpreter.interpreter_builder.grid_idx = None  # Whatever still asks the builder raises.
    programs.is_on, programs.ids, programs.order = True, places.T.copy(), "F"
    try:
        program()
    except Exception:
        accesses.undo()
        raise
    finally:
        interpreter._interpreter = usual
        programs.is_on, programs.order = False, "K"


def _run_group(name: str, program: Program, places: Any) -> None:
    if len(places) < _FEWEST or name in _refusing or not uses_fast_path("triton-lockstep"):
        return one_by_one(program, places)
    groups, unexpected = [places], None
    try:
        return _side_by_side(program, places)
    except programs.DivergedError as diverged:
        choices = dict.fromkeys(diverged.choices.tolist())
        groups = [places[diverged.choices == choice] for choice in choices]
    except programs.NotInLockstepError:
        _refusing.add(name)
    except Exception as error:
        _refusing.add(name)
        unexpected = repr(error)
    for group in groups:  # If the kernel is at fault, the interpreter raises that here.
        _run_group(name, program, group)
    if unexpected:
        warnings.warn(f"{name} ran one program at a time, after {unexpected}", LockstepWarning, 1)


def run(name: str, program: Program, places: Any) -> None:
    """`places` is [programs, 3]."""
    for start in range(0, len(places), _MOST):
        _run_group(name, program, places[start : start + _MOST])
