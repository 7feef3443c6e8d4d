"""The arguments of `ehs-repro models`."""

from typing import Annotated

import typer

from ..errors import InputError
from ..options import CaseOptions, InstallationOptions, RunOptions


def models(
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHITECTURE]...",
            help="A model or a drafter, given as an architecture name such as Qwen3ForCausalLM, a "
            "config.json, or a folder that holds one. Default: every architecture that supports "
            "extraction.",
        ),
    ] = None,
    drafters: Annotated[
        bool, typer.Option("--drafters", help="If no architecture is named, test every drafter.")
    ] = False,
    drafts_for: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="MODEL",
            help="The target model of the drafters: an architecture name or a config.json.",
        ),
    ] = None,
) -> None:
    """Test which layer ids vLLM saves correctly for a model architecture, or test a drafter.

    Each model is scaled down to a few layers, and needs no weights.
    """
    from ..catalog.loading import load_architecture, load_cases

    if drafts_for and not names:
        raise InputError("--target needs a drafter, as in `models DRAFTER --target MODEL`.")
    files = load_cases(names or [], lambda name: load_architecture(name, drafts_for))
    if drafters and (others := [file.name for file in files if not file.is_drafter]):
        raise InputError(
            f"{others[0]} is not a drafter that ehs-repro can build. To test it as an ordinary "
            "model, leave out --drafters."
        )

    from ..commands.models import run_models

    raise typer.Exit(run_models(files, drafters, vllm_options, run, options))
