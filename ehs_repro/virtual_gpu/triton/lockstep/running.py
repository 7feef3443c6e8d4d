"""Runs a Triton launch in lockstep: many programs in one vectorized pass through the kernel.

The grid is split into groups of programs that take the same branches.
"""

import warnings
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter

from ...fast_paths import uses_fast_path
from . import programs
from .accesses import Accesses

Program = Callable[[], object]
_MIN_GROUP, _MAX_GROUP = 3, 64
"""The smallest and the largest number of programs that run in one vectorized pass.

With fewer programs, splitting a group costs more than lockstep saves. With more, the blocks no
longer fit in the CPU's cache.
"""
_unsupported_kernels: set[str] = set()
"""The names of the kernels that have failed in lockstep, and now run one program at a time."""


class LockstepWarning(RuntimeWarning):
    """A Triton kernel raised when its programs ran in one vectorized pass, but not one at a time.

    The result is correct but slow. `shapes.py` needs to implement the operation that raised, or to
    reject it explicitly.
    """


def one_by_one(program: Program, grid_indices: Any) -> None:
    """Call `program`, a Triton kernel with its arguments bound, for each grid index in order."""
    for grid_index in grid_indices.tolist():
        interpreter.interpreter_builder.set_grid_idx(*grid_index)
        program()


def _run_in_lockstep(program: Program, grid_indices: Any) -> None:
    """Run the kernel `program` for all of `grid_indices` at once, in one vectorized pass.

    If the pass raises, its stores are undone before the exception propagates.
    """
    original, interpreter._interpreter = interpreter._interpreter, (accesses := Accesses())
    # Make any code that still reads a single program id from the builder raise.
    interpreter.interpreter_builder.grid_idx = None
    programs.is_on, programs.ids, programs.order = True, grid_indices.T.copy(), "F"
    try:
        program()
    except Exception:
        accesses.undo()
        raise
    finally:
        interpreter._interpreter = original
        programs.is_on, programs.order = False, "K"


def _run_group(name: str, program: Program, grid_indices: Any) -> None:
    """Run the kernel `program`, called `name`, for all of `grid_indices` in one vectorized pass.

    If the Triton programs (one for each grid index) take different branches, they are split into
    groups by branch, and each group is run again. They run one at a time if there are fewer than 3,
    or if the kernel fails when vectorized.
    """
    if (
        len(grid_indices) < _MIN_GROUP
        or name in _unsupported_kernels
        or not uses_fast_path("triton-lockstep")
    ):
        return one_by_one(program, grid_indices)
    groups, unexpected = [grid_indices], None
    try:
        return _run_in_lockstep(program, grid_indices)
    except programs.DivergedError as diverged:
        choices = dict.fromkeys(diverged.choices.tolist())
        groups = [grid_indices[diverged.choices == choice] for choice in choices]
    except programs.NotInLockstepError:
        _unsupported_kernels.add(name)
    except Exception as error:
        _unsupported_kernels.add(name)
        unexpected = repr(error)
    # If the error was a bug in the kernel itself, this rerun raises it again.
    for group in groups:
        _run_group(name, program, group)
    if unexpected:
        message = (
            f"The Triton kernel {name} ran one program at a time, which is slower, "
            f"because the virtual GPU's attempt to run its programs together raised {unexpected}. "
            "The results are not affected."
        )
        warnings.warn(message, LockstepWarning, 1)


def run(name: str, program: Program, grid_indices: Any) -> None:
    """Run the Triton kernel `program` for every row of `grid_indices`, which is [programs, 3].

    Up to 64 programs run in each vectorized pass. `name` identifies the kernel, so that a kernel
    that fails when vectorized runs one program at a time from then on.
    """
    for start in range(0, len(grid_indices), _MAX_GROUP):
        _run_group(name, program, grid_indices[start : start + _MAX_GROUP])
