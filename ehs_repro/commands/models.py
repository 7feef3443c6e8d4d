"""The `models` command: tests architectures with every layer id, and tests drafters."""

from dataclasses import replace

from ..cases.drafters import RECIPES
from ..catalog.loading import CaseFile, load_architecture
from ..catalog.untested_drafters import why_untested
from ..errors import Exit
from ..options import CaseOptions, InstallationOptions, RunOptions
from ..policy import Expected, ResultWithExpectation, outcome
from ..reports.console import err
from ..reports.grid import print_grid
from ..reports.terminal import say
from ..results import Result
from ..runner.questions import drafters_of, survey
from ..runner.workers import Workers
from ..session.expectations import expected_of, judged_architectures, judged_drafters
from .suite import run_suite


def run_models(
    named: list[CaseFile],
    test_drafters: bool,
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
) -> Exit:
    """Test the `named` architectures or drafters, print the results, and write the reports.

    If `named` is empty, test every architecture, or every drafter if `test_drafters` is set.
    """

    def every_architecture(workers: Workers) -> tuple[list[CaseFile], list[ResultWithExpectation]]:
        """Return a case for each testable architecture, and a result for each untestable one."""
        release = workers.installation.version
        say(err, f"Asking vLLM {release} which architectures support extraction.")
        known = survey(workers, None, run.timeout, also=judged_architectures(release))
        files = {name: replace(load_architecture(name), is_swept=True) for name in known}
        untestable = [
            ResultWithExpectation(
                Result(case=name, model=name, **outcome(each.cause, each.reason)),
                expected_of(files[name], release, expect_known=False),
            )
            for name, each in known.items()
            if each.cause
        ]
        return [files[name] for name, each in known.items() if not each.cause], untestable

    def every_drafter(workers: Workers) -> tuple[list[CaseFile], list[ResultWithExpectation]]:
        """Return a case for each drafter that ehs-repro can build, and a skip for the others."""
        release = workers.installation.version
        say(err, f"Asking vLLM {release} which drafters it has.")
        names = drafters_of(workers, run.timeout)
        untestable = [
            ResultWithExpectation(
                Result(case=name, **outcome("no-config", why_untested(name))),
                Expected(release, is_optional=True),
            )
            for name in names
            if name not in RECIPES
        ]
        testable = [name for name in RECIPES if name in [*names, *judged_drafters(release)]]
        return [replace(load_architecture(name), is_swept=True) for name in testable], untestable

    every = every_drafter if test_drafters else every_architecture
    suite = run_suite(named or every, vllm_options, run, options)
    print_grid(suite.console, suite.results)
    return suite.finish()
