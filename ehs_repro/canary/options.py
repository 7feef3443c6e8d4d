"""The options of `canary`. Only Typer is imported, to keep --help quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ..options import ReportOptions


@dataclass(frozen=True)
class CanaryOptions(ReportOptions):
    model: Annotated[
        str | None, Option(metavar="NAME", help="The served name, where there are several.")
    ] = None
    states: Annotated[
        Path | None, Option(metavar="DIR", help="Where the server's folder is mounted here.")
    ] = None
    weights: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Check the columns against this model.")
    ] = None
    layers: Annotated[str | None, Option(metavar="IDS", help="The server's layer ids.")] = None
    every: Annotated[
        float | None,
        Option(min=0, max=1e6, metavar="SECONDS", help="Repeat a light round, with this pause."),
    ] = None
    rounds: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after this many light rounds.")
    ] = None
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest prompt.")] = 16_384
    risky: Annotated[
        bool, Option("--risky", help="Also what kills the engine of some releases.")
    ] = False
    includes_open: Annotated[
        bool, Option("--open", help="Also the scenarios that the newest release still fails.")
    ] = False
    only: Annotated[
        list[str] | None, Option(metavar="SCENARIO", help="Send only this one. Repeatable.")
    ] = None
    timeout: Annotated[
        float, Option(min=0.001, max=1e6, metavar="SECONDS", help="For each reply and each lock.")
    ] = 300

    @property
    def repeats(self) -> bool:
        return self.every is not None or self.rounds is not None
