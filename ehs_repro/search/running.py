"""Runs the random bug search of `hunt` and `check`, then saves and reports its failures."""

import functools
import itertools
import shlex
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tomli_w

from ..catalog.loading import CaseFile, shipped_cases
from ..errors import Exit, InputError
from ..formats.search_results import Failure, Reported, SearchStatistics
from ..options import SearchOptions
from ..policy import Decision, Expected, ResultWithExpectation, decide, outcome
from ..reports.console import err, progress
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Result
from ..runner.workers import Workers
from ..session import Session, later_than_tested
from ..system.files import check_writable
from ..system.redaction import redact
from . import report
from .generate import EngineConfiguration
from .hunt import Hunt

_PLAIN_LINE_SECONDS = 30


def outputs_for(options: SearchOptions) -> Outputs:
    """Return the report writer, after checking that reports and case files can be written."""
    outputs = options.outputs()
    check_writable(options.out / "finding.toml")
    return outputs


def search(
    session: Session,
    workers: Workers,
    configurations: Iterator[EngineConfiguration],
    seconds: float,
    **options: Any,
) -> tuple[SearchStatistics, bool]:
    """Run the generated engines and requests for `seconds`, showing progress and each new failure.

    Return the statistics, and whether Ctrl-C interrupted the search. Keyword arguments are passed
    to `Hunt`. Raise InputError if no workload could run.
    """
    shown = time.monotonic()
    with progress(f"Searching on vLLM {workers.installation.version} for {seconds:g} s.") as show:

        def on_progress(statistics: SearchStatistics) -> None:
            nonlocal shown
            if time.monotonic() - shown > (0.2 if err.is_terminal else _PLAIN_LINE_SECONDS):
                shown = time.monotonic()
                found = len(statistics.failures)
                progress_so_far = f"{statistics.seconds:.0f} s, {statistics.workloads} workloads"
                show(f"{progress_so_far}, findings: {found}")

        hunt = Hunt(
            workers,
            functools.partial(session.job, workers),
            configurations,
            seconds,
            session.options.timeout,
            on_progress=on_progress,
            on_failure=lambda failure: say(err, f"Found: {failure.finding.message}"),
            **options,
        )
        try:
            hunt.run(session.options.at_once)
        except KeyboardInterrupt:
            return hunt.statistics, True
    if not hunt.statistics.workloads:
        why = next(iter(hunt.statistics.reasons("skip")), "no engine started.")
        raise InputError(f"No workload could run: {why}")
    return hunt.statistics, False


def save_case(failure: Failure, folder: Path) -> Path:
    """Write the failure as a case file with an unused name in `folder`, and return its path."""
    case, finding = failure.case, failure.finding
    summary = finding.message if failure.confirmed else f"Unconfirmed: {finding.message}"
    fields = {"summary": summary} | case.model_dump(exclude_defaults=True)
    if case.model != "stamped":
        # Other models have different default layers, so always write the layers for them.
        fields["layers"] = case.layers
    if finding.is_race:
        fields["races"] = True
    stem = finding.bug or "-".join(
        [finding.cause or finding.kind, *sorted(failure.signature.conditions)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}-{number}.toml" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("x", encoding="utf-8") as file:
        file.write(redact(tomli_w.dumps(fields)))
    return path


def _matching_case(failure: Failure, shipped: list[CaseFile]) -> str | None:
    """Return the name of the case in `shipped` that reproduces the same known bug, or None.

    The candidates are the cases whose first listed bug is the failure's bug. Prefer a case whose
    required events (`needs`) all occurred in the failing run, and then the case that requires the
    fewest.
    """
    candidates = [
        file for file in shipped if file.case.bugs and file.case.bugs[0].name == failure.finding.bug
    ]

    def distance(file: CaseFile) -> tuple[bool, int]:
        return not set(file.case.needs) <= set(failure.result.edges), len(file.case.needs)

    return min(candidates, key=distance).name if candidates else None


def save_findings(
    statistics: SearchStatistics, folder: Path, replay_options: list[str]
) -> list[Reported]:
    """Save each failure as a case file, and return the failures in the order they were found.

    `replay_options` are appended to each printed `ehs-repro case` command.
    """
    shipped = shipped_cases()
    reported = []
    for failure in sorted(statistics.failures, key=lambda each: each.found_after):
        path = save_case(failure, folder)
        replay = shlex.join(["ehs-repro", "case", str(path), *replay_options])
        reported.append(Reported(failure, path, replay, _matching_case(failure, shipped)))
    return reported


def finding_as_result(reported: Reported, expected: Expected) -> ResultWithExpectation:
    """Return a `Result` that holds only this failure's finding, paired with `expected`.

    This lets a search's failures be judged and reported like the results of cases. If the rerun
    that should have confirmed the failure neither passed nor failed, the result is an error.
    """
    failure = reported.failure
    finding = failure.finding
    changes = {"case": finding.bug or reported.path.stem, "findings": [finding]}
    if replay := failure.unjudged_replay:
        cause = "harness" if replay.cause == "not-applicable" else replay.cause
        changes |= outcome(cause, f"Unconfirmed: {finding.message} {replay.reason}")
    else:
        changes["reason"] = finding.message
    return ResultWithExpectation(failure.result.changed(**changes), expected)


def _every_result(
    statistics: SearchStatistics, reported: list[Reported], expected: Expected
) -> Iterator[ResultWithExpectation]:
    """Yield the results that summarize a search in the reports.

    There is one for all the workloads that passed, one for each failure, and one for each distinct
    reason for a skip or an error.
    """
    if statistics.passed:
        passed = outcome(None, f"{statistics.passed} of {statistics.workloads} workloads passed.")
        yield ResultWithExpectation(
            Result(case="workloads", seconds=statistics.seconds, **passed), expected
        )
    for each in reported:
        yield finding_as_result(each, expected)
    by_reason = {each.result.reason: each for each in statistics.others}
    for number, (result, its_expectation) in enumerate(by_reason.values(), 1):
        yield ResultWithExpectation(result.changed(case=f"{result.case}-{number}"), its_expectation)


def decision_on(
    statistics: SearchStatistics,
    reported: list[Reported],
    expected: Expected,
    interrupted: bool,
    more: Iterable[ResultWithExpectation] = (),
) -> Decision:
    """Return the final results and the exit status of a search, and of `more` results."""
    return decide([*more, *_every_result(statistics, reported, expected)], interrupted)


def finish(
    outputs: Outputs,
    seed: int,
    release: str,
    statistics: SearchStatistics,
    reported: list[Reported],
    decision: Decision,
    lists: dict[str, list[str]] | None = None,
    **more: object,
) -> Exit:
    """Write the reports and return the exit status.

    `lists` are added to the JUnit and Markdown reports, and keyword arguments to the JSON.
    """
    if untested_notice := later_than_tested(release):
        say(outputs.console, untested_notice, "yellow")
    json = report.as_json(release, seed, statistics, reported, **more)
    outputs.write_results(release, decision.results, untested_notice, json, lists)
    return decision.status
