"""Tries architectures with every layer id."""

from dataclasses import replace

from ..catalog.loading import CaseFile, load_architecture
from ..errors import Exit
from ..reports.console import err
from ..reports.grid import print_grid
from ..reports.terminal import say
from ..results import Result
from ..runner.questions import survey
from ..runner.workers import Workers
from .options import CaseOptions, RunOptions, TargetOptions
from .suite import run_suite


def run_models(
    named: list[CaseFile], target: TargetOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    untried: list[Result] = []

    def every_architecture(workers: Workers) -> list[CaseFile]:
        say(err, f"Asking vLLM {workers.target.version} which architectures support extraction.")
        known = survey(workers, None, run.timeout)
        untried.extend(
            Result(case=name, verdict="skip", reason=each.problem)
            for name, each in known.items()
            if each.problem
        )
        return [load_architecture(name) for name, each in known.items() if not each.problem]

    suite = run_suite(named or every_architecture, target, run, options)
    if not named:
        suite = replace(suite, results=[*map(_as_part_of_a_sweep, suite.results), *untried])
    print_grid(suite.console, suite.results)
    return suite.finish()


def _as_part_of_a_sweep(result: Result) -> Result:
    """Nobody asked for it by name, so one that cannot be built is no reason to stop a pipeline."""
    cannot = result.verdict == "error" and not result.bad_input
    return result.model_copy(update={"verdict": "skip"}) if cannot else result
