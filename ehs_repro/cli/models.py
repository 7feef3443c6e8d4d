from typing import Annotated

import typer

from ..commands.options import CaseOptions, RunOptions, TargetOptions


def models(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHITECTURE]...",
            help="A name such as Qwen3ForCausalLM, or a config.json or its folder. Default: all.",
        ),
    ] = None,
) -> None:
    """Try real architectures, shrunk, with every layer id."""
    from ..catalog.loading import load_architecture, load_cases

    files = load_cases(names or [], load_architecture)

    from ..commands.models import run_models

    raise typer.Exit(run_models(files, target, run, options))
