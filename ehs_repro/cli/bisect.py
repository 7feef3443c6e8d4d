"""The arguments of `ehs-repro bisect`."""

from typing import Annotated

from typer import Exit, Option

from ..options import CaseName, DiskGigabytes, Full, RunOptions


def bisect(
    name: CaseName,
    good: Annotated[
        str, Option(metavar="RELEASE", help="A vLLM release on which the case passes.")
    ],
    bad: Annotated[
        str,
        Option(
            metavar="RELEASE", help="A release on which the case fails, older or newer than --good."
        ),
    ],
    run: RunOptions,
    disk_budget: DiskGigabytes = 30,
    full: Full = False,
) -> None:
    """Find the vLLM release that broke a case, or the one that fixed it."""
    from ..commands.bisect import run_bisect

    raise Exit(run_bisect(name, good, bad, run, disk_budget, full))
