from typing import Annotated

import typer

from ..options import RunOptions, SearchOptions, Seconds, TargetOptions


def hunt(
    target: TargetOptions,
    run: RunOptions,
    search: SearchOptions,
    seconds: Seconds = 120,
    workloads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many workloads.")
    ] = None,
    drafters: Annotated[
        bool, typer.Option("--drafters", help="Search with real drafters alone.")
    ] = False,
) -> None:
    """Search for bugs with generated engines and workloads."""
    from ..commands.hunt import run_hunt

    raise typer.Exit(run_hunt(target, run, search, seconds, workloads, drafters))
