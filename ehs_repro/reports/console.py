"""Where commands print. Progress goes to standard error, results to standard output."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..errors import InputError
from ..system.files import check_writable, write_atomically
from .terminal import say
from .words import printable

STANDARD_OUTPUT = Path("-")
_SECONDS_BETWEEN_LINES = 5

err = Console(stderr=True, highlight=False)


def console_beside(*reports: Path | None) -> Console:
    """Check the reports' paths. If one takes standard output, people read standard error."""
    named = [report for report in reports if report]
    if len({report.resolve() for report in named}) < len(named):
        raise InputError("Two reports cannot be written to one place.")
    for report in named:
        if report != STANDARD_OUTPUT:
            check_writable(report)
    return err if STANDARD_OUTPUT in named else Console(highlight=False)


def write_report(path: Path | None, text: str) -> None:
    if path == STANDARD_OUTPUT:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
    elif path:
        try:
            write_atomically(path, text)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error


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
