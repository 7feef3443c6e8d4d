from typing import Annotated

import typer

from ..errors import InputError
from ..options import CaseOptions, RunOptions, TargetOptions


def models(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHITECTURE]...",
            help="A model or a drafter: a name such as Qwen3ForCausalLM, or a config.json or its "
            "folder. Default: all models.",
        ),
    ] = None,
    drafters: Annotated[
        bool, typer.Option("--drafters", help="With no name, try every drafter.")
    ] = False,
    drafts_for: Annotated[
        str | None,
        typer.Option(
            "--target", metavar="MODEL", help="What the drafters draft for: a name or a config."
        ),
    ] = None,
) -> None:
    """Try real architectures, shrunk, with every layer id. Or try real drafters."""
    from ..catalog.loading import load_architecture, load_cases

    if drafts_for and not names:
        raise InputError("--target needs a drafter, as in `models DRAFTER --target MODEL`.")
    files = load_cases(names or [], lambda name: load_architecture(name, drafts_for))
    if drafters and (others := [file.name for file in files if not file.is_drafter]):
        raise InputError(f"{others[0]} is no drafter that the harness can build.")

    from ..commands.models import run_models

    raise typer.Exit(run_models(files, drafters, target, run, options))
