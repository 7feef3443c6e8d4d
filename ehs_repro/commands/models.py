"""Tries architectures with every layer id."""

from dataclasses import replace

from ..catalog.loading import CaseFile, load_architecture
from ..errors import Exit
from ..policy import Tried, outcome
from ..reports.console import err
from ..reports.grid import print_grid
from ..reports.terminal import say
from ..results import Result
from ..runner.questions import survey
from ..runner.workers import Workers
from .expecting import expected_of, judged_architectures
from .options import CaseOptions, RunOptions, TargetOptions
from .suite import run_suite


def run_models(
    named: list[CaseFile], target: TargetOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    def every_architecture(workers: Workers) -> tuple[list[CaseFile], list[Tried]]:
        release = workers.target.version
        say(err, f"Asking vLLM {release} which architectures support extraction.")
        known = survey(workers, None, run.timeout, also=judged_architectures(release))
        files = {name: replace(load_architecture(name), is_swept=True) for name in known}
        untried = [
            Tried(
                Result(case=name, model=name, **outcome(each.cause, each.reason)),
                expected_of(files[name], release, expect_known=False),
            )
            for name, each in known.items()
            if each.cause
        ]
        return [files[name] for name, each in known.items() if not each.cause], untried

    suite = run_suite(named or every_architecture, target, run, options)
    print_grid(suite.console, suite.results)
    return suite.finish()
