"""The arguments of `ehs-repro case`, and its exit statuses for `git bisect run`."""

from typing import Annotated

import typer

from ..errors import Exit, InputError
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
    try:
        status = _run(name, vllm_options, run, options, issue)
    except InputError as error:
        from ..reports.console import complain
        from ..runner.workers import CannotStartError

        if not (git_bisect and isinstance(error, CannotStartError)):
            raise
        complain(str(error))
        status = Exit.BAD_INPUT
    if git_bisect:
        from ..policy import status_for_git

        status = status_for_git(status, depends_on_commit=True)
    raise typer.Exit(status)


def _run(
    name: str,
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    issue: bool,
) -> Exit:
    from ..catalog.loading import load_case

    file = load_case(name)

    from ..commands.issue import run_issue
    from ..commands.suite import run_one

    if issue:
        return run_issue(name, file, vllm_options, run, options)
    return run_one(file, vllm_options, run, options)
