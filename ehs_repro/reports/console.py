"""Prints errors and progress. They go to standard error, and results to standard output."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from .terminal import say
from .words import printable

_SECONDS_BETWEEN_LINES = 5

err = Console(stderr=True, highlight=False)


def complain(message: str) -> None:
    """Print an error message on standard error."""
    say(err, f"error: {message}", "red")


@contextmanager
def progress(task: str, every_line: bool = True) -> Iterator[Callable[[str], None]]:
    """Print `task`, and yield a function that shows a line of progress.

    On a terminal, the latest line appears next to a spinner. Elsewhere each line is printed, unless
    `every_line` is False.
    """
    say(err, task)
    if err.is_terminal:
        with err.status("") as status:
            yield lambda line: status.update(Text(printable(line), no_wrap=True))
    else:
        yield lambda line: say(err, f"  {line}") if every_line else None


@contextmanager
def counting(task: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress counter by a given amount.

    On a terminal the counter is a progress bar. Elsewhere a line is printed every few seconds.
    """
    from rich.progress import Progress

    done, shown = 0, time.monotonic()
    with Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
        counter = bar.add_task(task, total=total)

        def advance(count: int) -> None:
            nonlocal done, shown
            done += count
            bar.advance(counter, count)
            if not err.is_terminal and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                err.print(f"{task}: {done} of {total} {unit}")

        yield advance
