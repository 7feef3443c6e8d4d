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
        typer.Option(metavar="X", help="A release, a range as in '>=0.21,<0.24', or a checkout."),
    ],
    run: RunOptions,
    names: CaseNames = None,
    base: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="The environment for a checkout.")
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
    """Run cases against several releases. Run it again to resume."""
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
