"""What `hunt` and `check` share: run a search with progress shown, and report its bugs."""

import functools
import itertools
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from ...catalog.loading import shipped_cases
from ...errors import Exit, InputError
from ...formats.search_results import Bug, Reported, Tally
from ...reports.console import err, progress
from ...reports.terminal import say
from ...runner.workers import Workers
from ...system.files import check_writable
from ..session import Session
from .bugs import matching_case, signature_of
from .generate import Round
from .search import Hunt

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


def save_case(bug: Bug, folder: Path) -> Path:
    """Under a name that no file has yet."""
    fields = bug.case.model_dump(exclude_defaults=True)
    if bug.case.model != "stamped":  # Its default is another.
        fields["layers"] = bug.case.layers
    if bug.finding.kind == "stream-race":
        fields["races"] = True
    fields = {"summary": "Unconfirmed: " * (not bug.confirmed) + bug.finding.message, **fields}
    stem = "-".join([bug.finding.cause or bug.finding.kind, *sorted(signature_of(bug).triggers)])
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}-{number}.toml" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        tomli_w.dump(fields, file)
    return path


def replay_command(path: Path, options: list[str]) -> str:
    return shlex.join(["ehs-repro", "case", str(path), *options])


def save_findings(
    tally: Tally, folder: Path, replay_options: list[str], release: str
) -> list[Reported]:
    shipped = shipped_cases()
    reported = []
    for bug in sorted(tally.bugs, key=lambda bug: bug.found_after):
        path = save_case(bug, folder)
        replay = replay_command(path, replay_options)
        reported.append(Reported(bug, path, replay, *matching_case(bug, shipped, release)))
    return reported


def status_of(tally: Tally, interrupted: bool) -> Exit:
    if interrupted:
        return Exit.INTERRUPTED
    if tally.bugs:
        return Exit.FAILED
    return Exit.NO_VERDICT if tally.errors else Exit.PASSED
