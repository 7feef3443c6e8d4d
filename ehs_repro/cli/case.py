from typing import Annotated

import typer

from ..commands.options import CaseName, CaseOptions, RunOptions, TargetOptions
from ..errors import Exit, InputError


def case(
    name: CaseName,
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    git_bisect: Annotated[
        bool,
        typer.Option("--git-bisect", help="Exit 0 good, 1 bad, 125 untestable, 128 on bad usage."),
    ] = False,
    issue: Annotated[
        bool, typer.Option("--issue", help="Print a failure as a report to paste upstream.")
    ] = False,
) -> None:
    """Run one case and show it in detail."""
    try:
        status = _run(name, target, run, options, git_bisect, issue)
    except InputError as error:
        if not git_bisect:
            raise
        from ..reports.console import complain
        from ..runner.workers import CannotStartError

        complain(str(error))
        status = Exit.BISECT_SKIP if isinstance(error, CannotStartError) else Exit.BISECT_ABORT
    raise typer.Exit(status)


def _run(
    name: str,
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    git_bisect: bool,
    issue: bool,
) -> Exit:
    from ..catalog.loading import load_case

    file = load_case(name)

    from ..commands.issue import run_issue
    from ..commands.suite import run_one

    status = (
        run_issue(name, file, target, run, options)
        if issue
        else run_one(file, target, run, options)
    )
    # To git, 2 and 3 would mean a bad commit.
    return (
        Exit.BISECT_SKIP if git_bisect and status in (Exit.BAD_INPUT, Exit.NO_VERDICT) else status
    )
