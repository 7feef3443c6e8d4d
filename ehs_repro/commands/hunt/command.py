"""Searches with generated engines, and reports."""

from pathlib import Path

from ...errors import Exit
from ...reports import hunt as report
from ...reports.console import console_beside, write_report
from ..options import RunOptions, TargetOptions
from ..session import Session
from . import session as hunting
from .coverage import Coverage
from .generate import rounds


def run_hunt(
    target: TargetOptions,
    run: RunOptions,
    seconds: float,
    seed: int,
    out: Path,
    workloads: int | None,
    json: Path | None,
) -> Exit:
    console = console_beside(json)
    hunting.check_out_folder(out)
    session = Session(run)
    with session.workers(target) as workers:
        coverage = Coverage()
        tally, interrupted = hunting.search(
            session,
            workers,
            rounds(seed, coverage=coverage),
            seconds,
            most_workloads=workloads,
            on_result=coverage.note,
        )
    reported = hunting.save_findings(
        tally, out, target.as_arguments() + run.as_arguments(), workers.target.version
    )
    report.print_findings(console, reported)
    report.print_coverage(console, tally)
    write_report(json, report.as_json(workers.target.version, seed, tally, reported))
    return hunting.status_of(tally, interrupted)
