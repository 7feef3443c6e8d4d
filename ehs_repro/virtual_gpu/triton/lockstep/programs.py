"""The programs that are running side by side, if any are."""

from typing import Any, Literal

import numpy as np

is_on = False
ids: Any = None
"""Their places in the grid, as [3, programs]."""
order: Literal["K", "F"] = "K"
"""Of new arrays. Fortran's keeps each program's block together, and NumPy's loops long."""


class DivergedError(Exception):
    """They would take different branches."""

    def __init__(self, choices: Any) -> None:
        self.choices = choices


class NotInLockstepError(Exception):
    """The kernel does something that only one program at a time can do here."""


def agreed(values: Any) -> Any:
    """The one value that every program has."""
    if (values != values[0]).any():
        raise DivergedError(values)
    return values[0].item()


def steps(start: Any, end: Any, step: Any) -> list[Any]:
    """A loop's values. Its bounds may differ among the programs, so long as its length does not."""
    start, end, step = (np.atleast_1d(each).astype(np.int64) for each in (start, end, step))
    return [start + at * step for at in range(agreed(np.maximum(-((start - end) // step), 0)))]


def refuse(*args: Any, **kwargs: Any) -> None:
    raise NotInLockstepError
