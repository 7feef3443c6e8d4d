from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..commands.options import JsonPath, Restart


def audit(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Searched recursively.")],
    quick: Annotated[bool, Option("--quick", help="Read only the headers.")] = False,
    model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Recompute a sample with this model.")
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="IDS", help="The vLLM ids that the columns should hold.")
    ] = None,
    sample: Annotated[int, Option(min=1, metavar="N", help="How many files to recompute.")] = 16,
    regenerate: Annotated[
        Path | None, Option(help="Write the files to regenerate here, one a line.")
    ] = None,
    json: JsonPath = None,
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Local processes. Default: the cores, up to 16."),
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Scan on this Ray cluster.")] = None,
    restart: Restart = False,
) -> None:
    """Scan saved hidden states for damage. It only reads, and resumes if interrupted."""
    from ..commands.audit import run_audit

    raise typer.Exit(
        run_audit(
            folders,
            quick=quick,
            model=model,
            layers=layers,
            sample=sample,
            regenerate=regenerate,
            json=json,
            jobs=jobs,
            ray=ray,
            restart=restart,
        )
    )
