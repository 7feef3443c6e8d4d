"""What `hunt` and `check` share: run a search with progress shown, and report its failures."""

import functools
import itertools
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from ..catalog.loading import shipped_cases
from ..errors import Exit, InputError
from ..formats.search_results import Failure, Reported, Tally
from ..options import SearchOptions
from ..policy import Decision, Expected, Tried, decide, outcome
from ..reports.console import err, progress
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Result
from ..runner.workers import Workers
from ..session import Session, later_than_tested
from ..system.files import check_writable
from ..system.redaction import redact
from . import report
from .generate import Round
from .hunt import Hunt
from .matching import matching_case

_PLAIN_LINE_SECONDS = 30


def outputs_for(options: SearchOptions) -> Outputs:
    """Check that the reports and the findings' case files can be written."""
    outputs = options.outputs()
    check_writable(options.out / "finding.toml")
    return outputs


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
                found = len(tally.failures)
                show(f"{tally.seconds:.0f} s, {tally.workloads} workloads, {found} found")

        hunt = Hunt(
            workers,
            functools.partial(session.job, workers),
            rounds,
            seconds,
            session.options.timeout,
            on_progress=on_progress,
            on_failure=lambda failure: say(err, f"Found: {failure.finding.message}"),
            **options,
        )
        try:
            hunt.run(session.options.at_once)
        except KeyboardInterrupt:
            return hunt.tally, True
    if not hunt.tally.workloads:
        why = next(iter(hunt.tally.reasons("skip")), "no engine")
        raise InputError(f"No workload could run: {why}")
    return hunt.tally, False


def save_case(failure: Failure, folder: Path) -> Path:
    """Writes its case, under a name that no file has yet."""
    case, finding = failure.case, failure.finding
    summary = finding.message if failure.confirmed else f"Unconfirmed: {finding.message}"
    fields = {"summary": summary} | case.model_dump(exclude_defaults=True)
    if case.model != "stamped":  # Its default is another.
        fields["layers"] = case.layers
    if finding.is_race:
        fields["races"] = True
    stem = finding.bug or "-".join(
        [finding.cause or finding.kind, *sorted(failure.signature.triggers)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}-{number}.toml" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("x", encoding="utf-8") as file:
        file.write(redact(tomli_w.dumps(fields)))
    return path


def save_findings(tally: Tally, folder: Path, replay_options: list[str]) -> list[Reported]:
    shipped = shipped_cases()
    reported = []
    for failure in sorted(tally.failures, key=lambda each: each.found_after):
        path = save_case(failure, folder)
        replay = shlex.join(["ehs-repro", "case", str(path), *replay_options])
        reported.append(Reported(failure, path, replay, matching_case(failure, shipped)))
    return reported


def as_tried(reported: Reported, expected: Expected) -> Tried:
    """One finding as a result of its own. With a replay that had no verdict, it has none either."""
    failure = reported.failure
    finding = failure.finding
    changes = {"case": finding.bug or reported.path.stem, "findings": [finding]}
    if replay := failure.unjudged_replay:
        cause = "harness" if replay.cause == "not-applicable" else replay.cause
        changes |= outcome(cause, f"Unconfirmed: {finding.message} {replay.reason}")
    else:
        changes["reason"] = finding.message
    return Tried(failure.result.changed(**changes), expected)


def _every_result(tally: Tally, reported: list[Reported], expected: Expected) -> Iterator[Tried]:
    if tally.passed:
        passed = outcome(None, f"{tally.passed} of {tally.workloads} workloads passed.")
        yield Tried(Result(case="workloads", seconds=tally.seconds, **passed), expected)
    for each in reported:
        yield as_tried(each, expected)
    by_reason = {each.result.reason: each for each in tally.others}
    for number, (result, its_own) in enumerate(by_reason.values(), 1):
        yield Tried(result.changed(case=f"{result.case}-{number}"), its_own)


def decision_on(
    tally: Tally, reported: list[Reported], expected: Expected, interrupted: bool
) -> Decision:
    return decide(_every_result(tally, reported, expected), interrupted)


def finish(
    outputs: Outputs,
    seed: int,
    release: str,
    tally: Tally,
    reported: list[Reported],
    decision: Decision,
    **more: object,
) -> Exit:
    """Writes the reports, and gives the exit status. `more` goes into the JSON."""
    if later := later_than_tested(release):
        say(outputs.console, later, "yellow")
    json = report.as_json(release, seed, tally, reported, **more)
    outputs.write_results(release, decision.results, later, json)
    return decision.status
