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
    version: Annotated[str, typer.Argument(help="A release, `latest`, a checkout or a wheel.")],
    base: Annotated[str | None, typer.Option(help="The release that a checkout runs over.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(_PARTS)}, a case or an architecture."),
    ] = None,
    record: Annotated[bool, typer.Option("--record", help="Keep the verdicts.")] = False,
    work_dir: Annotated[Path | None, typer.Option(help="Where the logs go.")] = None,
) -> None:
    """Run the cases, `models` and a plain script, and list what is gone, missing or changed."""
    is_whole = set(only or ()) <= set(_PARTS)
    if record and not is_whole:
        raise InputError("--record needs whole parts; --only names a case or an architecture.")
    with (
        open_installation(version, None, progress, base) as installation,
        open_installation(None, None, progress) as tested,
    ):
        gone = names.gone(names.source_of(tested), names.source_of(installation))
        chosen = ["--vllm", version, *(["--base", base] if base else [])]
        results = _run(Runs(chosen, new_run_directory(work_dir)), only or _PARTS)
    changed = changes.changed_verdicts(NEWEST_TESTED, results, is_whole)
    print(
        changes.report(
            f"vLLM {installation.version} against {NEWEST_TESTED}", gone, results, changed
        )
    )
    if record:
        changes.record(installation.version, results)
    lost = [Result(case=name, **outcome("harness", "It is gone.")) for name in gone]
    sys.exit(status_of([*lost, *(result for each in results.values() for result in each)]))


try:
    typer.run(main)
except (InputError, NoVerdictError) as error:
    complain(str(error))
    sys.exit(Exit.BAD_INPUT if isinstance(error, InputError) else Exit.NO_VERDICT)
