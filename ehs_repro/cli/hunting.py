"""What `hunt` and `check` share: run a search with progress shown, and report its bugs."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..catalog import shipped_cases
from ..errors import Exit, InputError
from ..files import check_writable
from ..hunt.generate import Round
from ..hunt.search import Hunt, Tally
from ..reports.hunt import Reported, replay_command, save_case
from ..reports.terminal import say
from ..runner.workers import Workers
from .console import err, progress
from .session import Session

_PLAIN_LINE_SECONDS = 30


def check_out_folder(folder: Path) -> None:
    check_writable(folder / "finding.toml")


def search(
    session: Session, workers: Workers, rounds: Iterator[Round], seconds: float, **options: Any
) -> tuple[Tally, bool]:
    """The tally, and whether the search was interrupted."""
    shown = time.monotonic()
    with progress(f"Searching on vLLM {workers.target.version} for {seconds:g} s.") as show:

        def on_progress(tally: Tally) -> None:
            nonlocal shown
            if time.monotonic() - shown > (0.2 if err.is_terminal else _PLAIN_LINE_SECONDS):
                shown = time.monotonic()
                show(f"{tally.seconds:.0f} s, {tally.workloads} workloads, {len(tally.bugs)} found")

        hunt = Hunt(
            workers,
            functools.partial(session.job, workers),
            rounds,
            seconds,
            session.options.timeout,
            on_progress=on_progress,
            on_bug=lambda bug: say(err, f"Found: {bug.finding.message}"),
            **options,
        )
        try:
            hunt.run(session.options.at_once)
        except KeyboardInterrupt:
            return hunt.tally, True
    if not hunt.tally.workloads:
        raise InputError(f"No workload could run: {next(iter(hunt.tally.refusals), 'no engine')}")
    return hunt.tally, False


def save_findings(tally: Tally, folder: Path, replay_options: list[str]) -> list[Reported]:
    shipped = shipped_cases()
    reported = []
    for bug in sorted(tally.bugs, key=lambda bug: bug.found_after):
        path = save_case(bug, folder)
        replay = replay_command(path, replay_options)
        reported.append(Reported(bug, path, replay, bug.matching_case(shipped)))
    return reported


def status_of(tally: Tally, interrupted: bool) -> Exit:
    if interrupted:
        return Exit.INTERRUPTED
    if tally.bugs:
        return Exit.FAILED
    return Exit.NO_VERDICT if tally.errors else Exit.PASSED
