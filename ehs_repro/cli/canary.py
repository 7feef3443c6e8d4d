"""Declares the arguments of `ehs-repro canary`."""

from typing import Annotated

import typer

from ..canary.options import CanaryOptions


def canary(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="The server's address, with or without /v1.")
    ],
    options: CanaryOptions,
) -> None:
    """Test whether a running vLLM server saves correct hidden states.

    Sends test prompts and reads the files that they save, so the server's shared_storage_path must
    be reachable from this machine. The API key is read from VLLM_API_KEY.
    """
    from ..canary.command import run_canary

    raise typer.Exit(run_canary(url, options))
