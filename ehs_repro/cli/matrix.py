"""The arguments of `ehs-repro matrix`."""

from typing import Annotated

import typer

from ..options import (
    CaseNames,
    DiskGigabytes,
    ExpectKnown,
    Full,
    IncludeOpen,
    IncludeSlow,
    JsonPath,
    MarkdownPath,
    Restart,
    RunOptions,
)


def matrix(
    vllm: Annotated[
        list[str],
        typer.Option(
            metavar="X",
            help="A vLLM to test: a release number, a range such as '>=0.21,<0.24', or the path of "
            "a checkout. Repeatable.",
        ),
    ],
    run: RunOptions,
    names: CaseNames = None,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="RELEASE",
            help="The release that supplies the dependencies when --vllm is a checkout. Default: "
            "the nearest release.",
        ),
    ] = None,
    include_open: IncludeOpen = False,
    include_slow: IncludeSlow = False,
    expect_known: ExpectKnown = False,
    disk_budget: DiskGigabytes = 30,
    full: Full = False,
    restart: Restart = False,
    json: JsonPath = None,
    markdown: MarkdownPath = None,
) -> None:
    """Run cases on several vLLM releases, and print a table of verdicts.

    If the run is interrupted, repeat the command to resume it.
    """
    from ..commands.matrix import run_matrix

    raise typer.Exit(
        run_matrix(
            vllm,
            run,
            names,
            base=base,
            include_open=include_open,
            include_slow=include_slow,
            expect_known=expect_known,
            disk_budget=disk_budget,
            full=full,
            restart=restart,
            json=json,
            markdown=markdown,
        )
    )
