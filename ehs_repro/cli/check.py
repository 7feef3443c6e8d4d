from typing import Annotated

import typer

from ..options import RunOptions, SearchOptions, Seconds, TargetOptions


def check(
    target: TargetOptions,
    run: RunOptions,
    search: SearchOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- ARGUMENTS...", help="As you would give them to `vllm serve`."),
    ] = None,
    seconds: Seconds = 30,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="BUG", help="Accept this recorded bug. Repeatable.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="A warning is exit 1 too.")] = False,
    scaled_only: Annotated[
        bool, typer.Option("--scaled-only", help="Leave out your real sizes and the soak.")
    ] = False,
) -> None:
    """Test your own `vllm serve` configuration. It needs no weights."""
    from ..check.command import run_check

    raise typer.Exit(
        run_check(target, run, search, arguments, seconds, ignore or [], strict, scaled_only)
    )
