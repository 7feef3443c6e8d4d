"""Where commands print. Progress goes to standard error, results to standard output."""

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
    say(err, f"error: {message}", "red")


@contextmanager
def progress(task: str, every_line: bool = True) -> Iterator[Callable[[str], None]]:
    """A spinner with the latest line on a terminal; plain lines elsewhere."""
    say(err, task)
    if err.is_terminal:
        with err.status("") as status:
            yield lambda line: status.update(Text(printable(line), no_wrap=True))
    else:
        yield lambda line: say(err, f"  {line}") if every_line else None


@contextmanager
def counting(task: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. Elsewhere, a line now and then."""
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
