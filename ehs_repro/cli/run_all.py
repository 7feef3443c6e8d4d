import typer

from ..commands.options import CaseNames, CaseOptions, IncludeOpen, RunOptions, TargetOptions


def run_all(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: CaseNames = None,
    include_open: IncludeOpen = False,
) -> None:
    """Run every shipped case, or those named."""
    from ..catalog.loading import select_cases

    files, left_out = select_cases(names, include_open)  # First, so that a bad file is quick.

    from ..commands.suite import run_all

    raise typer.Exit(run_all(files, left_out, target, run, options))
