"""The command-line options of `audit`. This module avoids heavy imports, to keep --help fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ..options import JsonPath, Restart


@dataclass(frozen=True)
class AuditOptions:
    quick: Annotated[
        bool,
        Option("--quick", help="Read only headers, token ids and masks, not the hidden states."),
    ] = False
    dataset: Annotated[
        Path | None,
        Option(
            help="Check that each numbered file, such as hs_7.safetensors, holds the token ids of "
            "the row with that number in this local dataset."
        ),
    ] = None
    drafter: Annotated[
        str | None,
        Option(
            metavar="CONFIG",
            help="Check that the files have the columns, hidden size and vocabulary that this "
            "drafter needs. Give its config.json, its folder or its name on the Hugging Face Hub.",
        ),
    ] = None
    model: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_DIR",
            help="Recompute the hidden states of a sample of files with this Transformers model, "
            "and report saved rows or layers that do not match.",
        ),
    ] = None
    layers: Annotated[
        str | None,
        Option(
            metavar="IDS",
            help="With --model, the vLLM layer ids that the files should hold, such as 2,15,27.",
        ),
    ] = None
    sample: Annotated[
        int, Option(min=1, metavar="N", help="With --model, how many files to recompute.")
    ] = 16
    max_memory: Annotated[
        float | None,
        Option(
            min=0.001,
            metavar="GB",
            help="With --model, keep this many GB of weights in memory, and the rest on disk.",
        ),
    ] = None
    since: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Also report every file written at or after this time, damaged or not.",
        ),
    ] = None
    regenerate: Annotated[
        Path | None,
        Option(
            help="Write the paths of the files that need regenerating to this file, one per line."
        ),
    ] = None
    null: Annotated[
        bool,
        Option(
            "--null", help="Separate the paths in the --regenerate file with NUL, for xargs -0."
        ),
    ] = False
    json: JsonPath = None
    html: Annotated[Path | None, Option(help="Write a report to this file, as one HTML page.")] = (
        None
    )
    jobs: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many local processes scan the files. Default: one per core, up to 16.",
        ),
    ] = None
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Scan on the running Ray cluster at this address."),
    ] = None
    restart: Restart = False
