import typer

from ..options import CaseNames, CaseOptions, IncludeOpen, IncludeSlow, RunOptions, TargetOptions


def run_all(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: CaseNames = None,
    include_open: IncludeOpen = False,
    include_slow: IncludeSlow = False,
) -> None:
    """Run every shipped case, or those named."""
    from ..catalog.loading import select_cases

    files, left_out = select_cases(names, include_open, include_slow)  # A bad file fails fast.

    from ..commands.suite import run_all

    raise typer.Exit(run_all(files, left_out, target, run, options))
