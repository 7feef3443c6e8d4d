from typing import Annotated

import typer

from ..errors import Exit, InputError
from ..options import CaseName, CaseOptions, RunOptions, TargetOptions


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
        status = _run(name, target, run, options, issue)
    except InputError as error:
        from ..reports.console import complain
        from ..runner.workers import CannotStartError

        if not (git_bisect and isinstance(error, CannotStartError)):
            raise
        complain(str(error))
        status = Exit.BAD_INPUT
    if git_bisect:
        from ..policy import status_for_git

        status = status_for_git(status, is_of_this_commit=True)
    raise typer.Exit(status)


def _run(
    name: str,
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    issue: bool,
) -> Exit:
    from ..catalog.loading import load_case

    file = load_case(name)

    from ..commands.issue import run_issue
    from ..commands.suite import run_one

    if issue:
        return run_issue(name, file, target, run, options)
    return run_one(file, target, run, options)
