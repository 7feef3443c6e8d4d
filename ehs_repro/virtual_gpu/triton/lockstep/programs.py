"""The state of the group of Triton programs that is currently running in lockstep."""

from typing import Any, Literal

import numpy as np

is_on = False
"""Whether a group is running in lockstep now."""
ids: Any = None
"""The grid indices of the group's programs, as [3, programs]."""
order: Literal["K", "F"] = "K"
"""The memory order for new arrays.

Lockstep uses Fortran order, which keeps each program's block contiguous and so keeps NumPy's inner
loops long.
"""


class DivergedError(Exception):
    """The programs would take different branches. `choices` holds each program's deciding value."""

    def __init__(self, choices: Any) -> None:
        self.choices = choices


class NotInLockstepError(Exception):
    """The kernel uses an operation that is supported only when programs run one at a time."""


def common_value(values: Any) -> Any:
    """Return the value that all programs share, or raise DivergedError if their values differ."""
    if (values != values[0]).any():
        raise DivergedError(values)
    return values[0].item()


def steps(start: Any, end: Any, step: Any) -> list[Any]:
    """Return the loop variable's values, as one array over the programs for each iteration.

    The programs may have different bounds. Raise DivergedError if their iteration counts differ.
    """
    start, end, step = (np.atleast_1d(each).astype(np.int64) for each in (start, end, step))
    return [
        start + at * step for at in range(common_value(np.maximum(-((start - end) // step), 0)))
    ]


def refuse(*args: Any, **kwargs: Any) -> None:
    raise NotInLockstepError
