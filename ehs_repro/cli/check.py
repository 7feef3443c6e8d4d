from pathlib import Path
from typing import Annotated

import typer

from ..commands.options import JsonPath, OutFolder, RunOptions, Seconds, Seed, TargetOptions


def check(
    target: TargetOptions,
    run: RunOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- ARGUMENTS...", help="As you would give them to `vllm serve`."),
    ] = None,
    seconds: Seconds = 30,
    seed: Seed = 0,
    out: OutFolder = Path("ehs-repro-findings"),
    json: JsonPath = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="BUG", help="Accept this recorded bug. Repeatable.")
    ] = None,
) -> None:
    """Test your own `vllm serve` configuration. It needs no weights."""
    from ..commands.check.command import run_check

    raise typer.Exit(run_check(target, run, arguments, seconds, seed, out, json, ignore or []))
