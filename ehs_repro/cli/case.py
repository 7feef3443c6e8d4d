from typing import Annotated

import typer

from ..errors import Exit, InputError
from .options import CaseName, CaseOptions, RunOptions, TargetOptions


def case(
    name: CaseName,
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    git_bisect: Annotated[
        bool,
        typer.Option("--git-bisect", help="Exit 0 good, 1 bad, 125 untestable, 128 on bad usage."),
    ] = False,
) -> None:
    """Run one case and show it in detail."""
    try:
        status = _run(name, target, run, options, git_bisect)
    except InputError as error:
        from ..runner.workers import CannotStartError
        from .console import complain

        if not git_bisect:
            raise
        complain(str(error))
        status = Exit.BISECT_SKIP if isinstance(error, CannotStartError) else Exit.BISECT_ABORT
    raise typer.Exit(status)


def _run(
    name: str, target: TargetOptions, run: RunOptions, options: CaseOptions, git_bisect: bool
) -> Exit:
    from ..catalog import load_case

    file = load_case(name)

    from ..reports.cache_map import print_cache
    from ..reports.terminal import print_detail, say
    from .suite import run_suite

    suite = run_suite([file], target, run, options)
    if file.case.summary:
        say(suite.console, file.case.summary + "\n")
    for result in suite.results:
        print_detail(suite.console, result)
        print_cache(suite.console, result)
    status = suite.finish()
    # To git, 2 and 3 would mean a bad commit.
    return (
        Exit.BISECT_SKIP if git_bisect and status in (Exit.BAD_INPUT, Exit.NO_VERDICT) else status
    )
