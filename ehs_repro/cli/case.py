"""The arguments of `ehs-repro case`, and its exit statuses for `git bisect run`."""

from typing import Annotated

import typer

from ..errors import Exit
from ..options import CaseName, CaseOptions, InstallationOptions, RunOptions


def case(
    name: CaseName,
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    git_bisect: Annotated[
        bool,
        typer.Option(
            "--git-bisect",
            help="Use the exit statuses of `git bisect run`: 0 for a good commit, 1 for a bad one, "
            "125 to skip it, and 128 for a usage error.",
        ),
    ] = False,
    issue: Annotated[
        bool,
        typer.Option(
            "--issue",
            help="If the case fails, print a Markdown bug report for vLLM's issue tracker.",
        ),
    ] = False,
) -> None:
    """Run one test case and show its result in detail."""
    from ..catalog.loading import load_case

    # Load the case before the slow imports below, so that a bad case file is reported quickly.
    file = load_case(name)

    from ..commands.issue import run_issue
    from ..commands.suite import run_one
    from ..policy import status_for_git
    from ..reports.console import complain
    from ..runner.workers import CannotStartError

    try:
        if issue:
            status = run_issue(name, file, vllm_options, run, options)
        else:
            status = run_one(file, vllm_options, run, options)
    except CannotStartError as error:
        if not git_bisect:
            raise
        complain(str(error))
        status = Exit.BAD_INPUT
    raise typer.Exit(status_for_git(status, depends_on_commit=True) if git_bisect else status)
