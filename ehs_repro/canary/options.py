"""The options of `canary`. This module avoids heavy imports, to keep --help quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ..options import ReportOptions


@dataclass(frozen=True)
class CanaryOptions(ReportOptions):
    """The command-line options of `canary`, in addition to the report options."""

    model: Annotated[
        str | None, Option(metavar="NAME", help="The model to test, if the server serves several.")
    ] = None
    states: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where the server's shared_storage_path is mounted on this machine, if the "
            "server uses another path for it.",
        ),
    ] = None
    weights: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_DIR",
            help="Check that the server saves the right layers, by recomputing some from the "
            "weights in this Hub model or folder.",
        ),
    ] = None
    layers: Annotated[
        str | None,
        Option(
            metavar="IDS",
            help="With --weights, the layer ids that the server should save, such as 2,15,27,30.",
        ),
    ] = None
    every: Annotated[
        float | None,
        Option(
            min=0,
            max=1e6,
            metavar="SECONDS",
            help="Monitor the server: repeat a few scenarios, with this pause between rounds.",
        ),
    ] = None
    rounds: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Monitor the server: repeat a few scenarios N times."),
    ] = None
    max_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The length of the longest prompt to send, in tokens.")
    ] = 16_384
    risky: Annotated[
        bool,
        Option("--risky", help="Also run scenarios that may crash this server's vLLM release."),
    ] = False
    includes_open: Annotated[
        bool, Option("--open", help="Also run scenarios that the newest tested vLLM still fails.")
    ] = False
    only: Annotated[
        list[str] | None, Option(metavar="SCENARIO", help="Run only this scenario. Repeatable.")
    ] = None
    timeout: Annotated[
        float,
        Option(
            min=0.001,
            max=1e6,
            metavar="SECONDS",
            help="How long to wait for each reply, file or file lock, and for a server restart.",
        ),
    ] = 300

    @property
    def repeats(self) -> bool:
        """Whether to monitor the server by repeating a few scenarios (--every or --rounds)."""
        return self.every is not None or self.rounds is not None
