"""The command line of scripts/next-release."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ehs_repro.catalog import shipped
from ehs_repro.errors import Exit, InputError, NoVerdictError
from ehs_repro.installations import NEWEST_TESTED, open_installation
from ehs_repro.policy import outcome, status_of
from ehs_repro.reports.console import complain, progress
from ehs_repro.results import Result
from ehs_repro.system.run_folders import new_run_directory

from . import changes, names
from .runs import PLAIN_SCRIPT, Runs

_PARTS = ["cases", "models", "drafters", PLAIN_SCRIPT]


def _run(runs: Runs, only: list[str]) -> changes.Results:
    """Run the parts, cases and architectures that `only` names, and return their results."""
    cases = [name for name in only if name in shipped.case_files()]
    models = [name for name in only if name not in (*cases, *_PARTS)]
    results = {}
    if cases or "cases" in only:
        results["cases"] = runs.cases(cases)
    if models or "models" in only:
        results["architectures"] = runs.architectures(models)
    if "drafters" in only:
        results["drafters"] = runs.drafters()
    if PLAIN_SCRIPT in only:
        results["scripts"] = [runs.script()]
    return results


def main(
    version: Annotated[
        str,
        typer.Argument(
            help="The vLLM to test: a release number, `latest`, or the path of a checkout or wheel."
        ),
    ],
    base: Annotated[
        str | None,
        typer.Option(help="The release that supplies the dependencies for a checkout or wheel."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Run only this part ({', '.join(_PARTS)}), case or architecture. May be repeated."
        ),
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Save the verdicts in cases/records/verdicts.")
    ] = False,
    work_dir: Annotated[
        Path | None, typer.Option(help="The folder in which to write logs.")
    ] = None,
) -> None:
    """Test a new vLLM, and report how it differs from the newest tested release.

    This runs the cases, `ehs-repro models` on the architectures and drafters,
    and an ordinary vLLM script. It lists the vLLM names that ehs-repro uses and
    that no longer exist, the kernels that have no CPU implementation, and the
    verdicts that changed.
    """
    ran_whole_parts = set(only or ()) <= set(_PARTS)
    if record and not ran_whole_parts:
        raise InputError(
            "--record cannot save the verdict of a single case or architecture. "
            f"Leave out --only, or give it whole parts: {', '.join(_PARTS)}."
        )
    with (
        open_installation(version, None, progress, base) as installation,
        open_installation(None, None, progress) as tested,
    ):
        removed = names.gone(names.source_of(tested), names.source_of(installation))
        vllm_arguments = ["--vllm", version, *(["--base", base] if base else [])]
        results = _run(Runs(vllm_arguments, new_run_directory(work_dir)), only or _PARTS)
    changed = changes.changed_verdicts(NEWEST_TESTED, results, ran_whole_parts)
    print(
        changes.report(
            f"vLLM {installation.version} compared with {NEWEST_TESTED}", removed, results, changed
        )
    )
    if record:
        changes.record(installation.version, results)
    # Each removed name counts as a result without a verdict, so the exit status is not 0.
    removed_results = [
        Result(case=name, **outcome("harness", "This vLLM no longer has this name."))
        for name in removed
    ]
    sys.exit(
        status_of([*removed_results, *(result for each in results.values() for result in each)])
    )


try:
    typer.run(main)
except (InputError, NoVerdictError) as error:
    complain(str(error))
    sys.exit(Exit.BAD_INPUT if isinstance(error, InputError) else Exit.NO_VERDICT)
