"""Declares the arguments of `ehs-repro check`."""

from typing import Annotated

import typer

from ..options import InstallationOptions, RunOptions, SearchOptions, Seconds


def check(
    vllm_options: InstallationOptions,
    run: RunOptions,
    search: SearchOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- ARGUMENTS...", help="The arguments that you give `vllm serve`."),
    ] = None,
    seconds: Seconds = 10,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="BUG", help="Report this known vLLM bug without failing the check. Repeatable."
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Also fail on warnings, which are faults in the files of aborted requests.",
        ),
    ] = False,
    scaled_only: Annotated[
        bool,
        typer.Option(
            "--scaled-only",
            help="Test only with small length and batch limits. Skip the slower runs that use the "
            "limits in your `vllm serve` arguments, and the test for leaks.",
        ),
    ] = False,
    drafter: Annotated[
        str | None,
        typer.Option(
            metavar="CONFIG",
            help="Also test that vLLM would feed this drafter the hidden states that the server "
            "saves. Give its config.json, its folder or its name on the Hugging Face Hub.",
        ),
    ] = None,
) -> None:
    """Test your `vllm serve` arguments, without a GPU or model weights."""
    from ..check.command import run_check

    raise typer.Exit(
        run_check(
            vllm_options,
            run,
            search,
            arguments,
            seconds,
            ignore or [],
            strict,
            scaled_only,
            drafter,
        )
    )
