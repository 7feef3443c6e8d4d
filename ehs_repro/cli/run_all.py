import typer

from .options import CaseNames, CaseOptions, IncludeOpen, RunOptions, TargetOptions


def run_all(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: CaseNames = None,
    include_open: IncludeOpen = False,
) -> None:
    """Run every shipped case, or those named."""
    from ..catalog import select_cases

    files, left_out = select_cases(names, include_open)

    from ..reports.terminal import print_summary, say
    from .suite import run_suite

    suite = run_suite(files, target, run, options)
    print_summary(suite.console, suite.results)
    if left_out:
        suite.console.print()
        say(suite.console, f"Open bugs, not run without --open: {', '.join(left_out)}.")
    status = suite.finish()
    if options.trace:
        suite.print_all_results()
    raise typer.Exit(status)
