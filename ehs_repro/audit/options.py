"""The options of `audit`. Only Typer is imported, to keep --help quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ..options import JsonPath, Restart


@dataclass(frozen=True)
class AuditOptions:
    quick: Annotated[bool, Option("--quick", help="Read only headers and token ids.")] = False
    dataset: Annotated[
        Path | None, Option(help="The tokenized dataset that the files were made from.")
    ] = None
    model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Recompute a sample with this model.")
    ] = None
    layers: Annotated[
        str | None, Option(metavar="IDS", help="The vLLM ids that the columns should hold.")
    ] = None
    sample: Annotated[int, Option(min=1, metavar="N", help="How many files to recompute.")] = 16
    max_memory: Annotated[
        float | None,
        Option(min=0.001, metavar="GB", help="Keep the rest of the model's weights on disk."),
    ] = None
    since: Annotated[
        str | None, Option(metavar="TIME", help="Also list every file written from then on.")
    ] = None
    regenerate: Annotated[
        Path | None, Option(help="Write the files to regenerate here, one a line.")
    ] = None
    null: Annotated[bool, Option("--null", help="End each of those with NUL, as for xargs -0.")] = (
        False
    )
    json: JsonPath = None
    html: Annotated[Path | None, Option(help="Write a report as one HTML page.")] = None
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Local processes. Default: the cores, up to 16."),
    ] = None
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Scan on this Ray cluster.")] = None
    restart: Restart = False
