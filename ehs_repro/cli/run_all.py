"""The arguments of `ehs-repro run-all`."""

import typer

from ..options import (
    CaseNames,
    CaseOptions,
    IncludeOpen,
    IncludeSlow,
    InstallationOptions,
    RunOptions,
)


def run_all(
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    names: CaseNames = None,
    include_open: IncludeOpen = False,
    include_slow: IncludeSlow = False,
) -> None:
    """Run the shipped test cases, or only the named ones."""
    from ..catalog.loading import select_cases

    # Load the cases before the slow import below, so that a bad case file is reported quickly.
    files, left_out = select_cases(names, include_open, include_slow)

    from ..commands.suite import run_all

    raise typer.Exit(run_all(files, left_out, vllm_options, run, options))
