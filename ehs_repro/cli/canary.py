from typing import Annotated

import typer

from ..canary.options import CanaryOptions


def canary(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, with or without /v1.")],
    options: CanaryOptions,
) -> None:
    """Judge your running server. The key comes from VLLM_API_KEY."""
    from ..canary.command import run_canary

    raise typer.Exit(run_canary(url, options))
