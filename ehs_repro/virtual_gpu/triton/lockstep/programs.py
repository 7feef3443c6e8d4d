"""The state of the Triton programs that are running in lockstep (in one vectorized pass)."""

from typing import Any, Literal

import numpy as np

is_on = False
"""Whether a group of programs is running in one vectorized pass now."""
ids: Any = None
"""The grid indices of the group's programs, as [3, programs]."""
order: Literal["K", "F"] = "K"
"""The memory order for new arrays.

Lockstep uses Fortran order, which keeps each program's block contiguous and so keeps NumPy's inner
loops long.
"""


class DivergedError(Exception):
    """Triton programs that run together would take different branches, so they must be split up.

    `choices` holds each program's branch condition, loop count or index.
    """

    def __init__(self, choices: Any) -> None:
        self.choices = choices


class NotInLockstepError(Exception):
    """The Triton kernel uses an operation that works only if its programs run one at a time.

    The caller then undoes the vectorized pass, and runs the programs that way.
    """


def common_value(values: Any) -> Any:
    """Return the single value in `values`, which has one entry for each Triton program.

    Raise DivergedError if the entries differ.
    """
    if (values != values[0]).any():
        raise DivergedError(values)
    return values[0].item()


def steps(start: Any, end: Any, step: Any) -> list[Any]:
    """Return the values of a `range` loop's variable for Triton programs that run together.

    The list has one array for each iteration, with one entry for each program. The programs may
    have different bounds. Raise DivergedError if their iteration counts differ.
    """
    start, end, step = (np.atleast_1d(each).astype(np.int64) for each in (start, end, step))
    return [
        start + at * step for at in range(common_value(np.maximum(-((start - end) // step), 0)))
    ]


def refuse(*args: Any, **kwargs: Any) -> None:
    raise NotInLockstepError
