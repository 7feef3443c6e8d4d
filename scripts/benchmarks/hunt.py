"""Benchmarks of `ehs-repro hunt`: how soon it finds bugs, and how many workloads it runs."""

import functools
from collections.abc import Callable
from pathlib import Path

from ehs_repro.formats.search_results import Failure, SearchStatistics
from ehs_repro.installations import NEWEST_TESTED
from ehs_repro.options import InstallationOptions, RunOptions
from ehs_repro.runner.jobs import run_job
from ehs_repro.runner.workers import Workers
from ehs_repro.search.generate import engine_configurations
from ehs_repro.search.hunt import Hunt
from ehs_repro.session import Session

from .timing import OLD, Rows, report

_SEEDS = range(5)
_LIMIT_SECONDS = 300
_BUGS = ("padding-write", "cached-rows-missing", "batch-order")
_FAULTS = """change-last-token change-value drop-draft-row final-state-early nan-value shift-rows
skip-reused-slots unclamp-padding"""


def _hunt_for(
    wanted: set[str],
    label: Callable[[Failure], str | None],
    session: Session,
    workers: Workers,
    seed: int,
) -> dict[str, str]:
    """Search for the failures named in `wanted`, and return a table cell for each name.

    The cell gives the seconds until the failure first occurred, and its number of requests. A
    failure counts only if a replay confirmed it and it was minimized to at most three requests.
    `label` returns a failure's name, or None to ignore the failure. `wanted` does not guide the
    search, which only ends early once every name has been found.
    """
    found: dict[str, Failure] = {}
    labelled: list[Failure] = []

    def label_new_failures(statistics: SearchStatistics) -> None:
        for bug in [bug for bug in statistics.failures if bug not in labelled]:
            labelled.append(bug)
            if bug.confirmed and len(bug.case.requests) <= 3 and (name := label(bug)):
                found.setdefault(name, bug)
        if wanted <= found.keys():
            hunt.seconds = 0  # Setting the time budget to zero ends the search.

    make_job = functools.partial(session.job, workers)
    hunt = Hunt(
        workers,
        make_job,
        engine_configurations(seed),
        _LIMIT_SECONDS,
        60,
        on_progress=label_new_failures,
    )
    hunt.run(session.options.at_once)
    label_new_failures(hunt.statistics)
    return dict.fromkeys(wanted, "not found") | {
        name: f"{bug.found_after:.0f} s ({len(bug.case.requests)})" for name, bug in found.items()
    }


def measure(scratch: Path) -> Rows:
    """Time how long `hunt` takes to find an old release's known bugs, and each injected fault."""
    yield ["Bug or fault", "vLLM", *(f"Seed {seed}: time (requests)" for seed in _SEEDS)]
    unpatched_session = Session(RunOptions(work_dir=scratch))
    with unpatched_session.workers(InstallationOptions(OLD)) as workers:

        def known_bug_name(bug: Failure) -> str | None:
            return bug.finding.bug

        by_seed = [
            _hunt_for({*_BUGS}, known_bug_name, unpatched_session, workers, seed) for seed in _SEEDS
        ]
    for name in _BUGS:
        yield [f"`{name}`", OLD, *(found[name] for found in by_seed)]
    with unpatched_session.workers(InstallationOptions()) as workers:

        def label_if_caused_by_patch(bug: Failure) -> str | None:
            """Return "patch" if the failing case passes without the injected fault."""
            unpatched = run_job(workers, unpatched_session.job(workers, "unpatched", bug.case), 60)
            return "patch" if unpatched.result.verdict == "pass" else None

        for fault in _FAULTS.split():
            patched = Session(RunOptions(patch=[fault]))
            found = _hunt_for({"patch"}, label_if_caused_by_patch, patched, workers, _SEEDS[0])
            yield [f"`{fault}`", NEWEST_TESTED, found["patch"], *[""] * len(_SEEDS[1:])]


def measure_rate(scratch: Path) -> Rows:
    """Count the workloads per second in five minutes of a default `hunt`.

    The time includes starting engines and minimizing the failures that are found.
    """
    yield ["Workloads", "Engines", "Workloads per second"]
    hunt_report = report("hunt", "--seed", 2026, "--time", 300, "--out", scratch / "findings")
    rate = hunt_report["workloads"] / hunt_report["seconds"]
    yield [str(hunt_report["workloads"]), str(hunt_report["engines"]), f"{rate:.1f}"]
