from pathlib import Path
from typing import Annotated

import typer

from ..commands.options import JsonPath, OutFolder, RunOptions, Seconds, Seed, TargetOptions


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
    from ..commands.hunt.command import run_hunt

    raise typer.Exit(run_hunt(target, run, seconds, seed, out, workloads, json))
