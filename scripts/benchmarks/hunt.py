"""How long a hunt takes to find the old release's bugs, and each planted fault."""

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
    """The search is told nothing. It is only stopped once it has what is wanted."""
    found: dict[str, Failure] = {}
    labelled: list[Failure] = []

    def label_new_failures(statistics: SearchStatistics) -> None:
        for bug in [bug for bug in statistics.failures if bug not in labelled]:
            labelled.append(bug)
            if bug.confirmed and len(bug.case.requests) <= 3 and (name := label(bug)):
                found.setdefault(name, bug)
        if wanted <= found.keys():
            hunt.seconds = 0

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
    yield ["Bug or fault", "vLLM", *(f"Seed {seed}" for seed in _SEEDS)]
    plain = Session(RunOptions(work_dir=scratch))
    with plain.workers(InstallationOptions(OLD)) as workers:

        def recorded(bug: Failure) -> str | None:
            return bug.finding.bug

        by_seed = [_hunt_for({*_BUGS}, recorded, plain, workers, seed) for seed in _SEEDS]
    for name in _BUGS:
        yield [f"`{name}`", OLD, *(found[name] for found in by_seed)]
    with plain.workers(InstallationOptions()) as workers:

        def blame(bug: Failure) -> str | None:
            unpatched = run_job(workers, plain.job(workers, "unpatched", bug.case), 60)
            return "patch" if unpatched.result.verdict == "pass" else None

        for fault in _FAULTS.split():
            patched = Session(RunOptions(patch=[fault]))
            found = _hunt_for({"patch"}, blame, patched, workers, _SEEDS[0])
            yield [f"`{fault}`", NEWEST_TESTED, found["patch"], *[""] * len(_SEEDS[1:])]


def measure_rate(scratch: Path) -> Rows:
    """Five minutes of the default hunt, which also builds engines and minimises what it finds."""
    yield ["Workloads", "Engines", "Workloads a second"]
    hunted = report("hunt", "--seed", 2026, "--time", 300, "--out", scratch / "findings")
    rate = hunted["workloads"] / hunted["seconds"]
    yield [str(hunted["workloads"]), str(hunted["engines"]), f"{rate:.1f}"]
