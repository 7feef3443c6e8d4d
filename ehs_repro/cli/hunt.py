"""The arguments of `ehs-repro hunt`."""

from typing import Annotated

import typer

from ..options import InstallationOptions, RunOptions, SearchOptions, Seconds


def hunt(
    vllm_options: InstallationOptions,
    run: RunOptions,
    search: SearchOptions,
    seconds: Seconds = 120,
    workloads: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stop after this many workloads (sets of requests)."),
    ] = None,
    drafters: Annotated[
        bool,
        typer.Option("--drafters", help="Test only speculative decoding with drafter models."),
    ] = False,
) -> None:
    """Search for new bugs with randomly generated engine settings and requests."""
    from ..commands.hunt import run_hunt

    raise typer.Exit(run_hunt(vllm_options, run, search, seconds, workloads, drafters))
