from pathlib import Path
from typing import Annotated

import typer

from .options import JsonPath, OutFolder, RunOptions, Seconds, Seed, TargetOptions


def hunt(
    target: TargetOptions,
    run: RunOptions,
    seconds: Seconds = 120,
    seed: Seed = 0,
    out: OutFolder = Path("ehs-repro-findings"),
    workloads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many workloads.")
    ] = None,
    json: JsonPath = None,
) -> None:
    """Search for bugs with generated engines and workloads."""
    from ..hunt.generate import rounds
    from ..reports import hunt as report
    from . import hunting
    from .console import console_beside, write_report
    from .session import Session

    console = console_beside(json)
    hunting.check_out_folder(out)
    session = Session(run)
    with session.workers(target) as workers:
        tally, interrupted = hunting.search(
            session, workers, rounds(seed), seconds, most_workloads=workloads
        )
    reported = hunting.save_findings(tally, out, target.as_arguments() + run.as_arguments())
    report.print_findings(console, reported)
    report.print_coverage(console, tally)
    write_report(json, report.as_json(workers.target.version, seed, tally, reported))
    raise typer.Exit(hunting.status_of(tally, interrupted))
