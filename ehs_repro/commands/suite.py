"""What `run-all` and `case` share: run the cases, judge them, write the reports."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console

from ..catalog.loading import CaseFile
from ..catalog.parsing import parse_settings
from ..errors import Exit
from ..formats.protocol import ALL_RESULTS, TRACE
from ..options import CaseOptions, RunOptions, TargetOptions
from ..policy import Decision, Tried, decide
from ..reports import words
from ..reports.cache_map import print_cache
from ..reports.console import complain
from ..reports.outputs import Outputs
from ..reports.terminal import print_detail, print_summary, say
from ..results import Result
from ..runner.workers import Workers
from ..session import Session, later_than_tested


@dataclass(frozen=True)
class Suite:
    console: Console
    outputs: Outputs
    version: str
    decision: Decision

    @property
    def results(self) -> list[Result]:
        return self.decision.results

    def finish(self) -> Exit:
        """Write the reports, print the last lines, and give the exit status."""
        version, (results, status) = self.version, self.decision
        self.console.print()
        if later := later_than_tested(version):
            for line in [later, *words.what_is_missing(results)]:
                say(self.console, line, "yellow")
        stopped = "Interrupted. " if status is Exit.INTERRUPTED else ""
        say(self.console, f"{stopped}vLLM {version}: {words.tally(results)}.", "bold")
        self.outputs.write_results(version, results, later)
        if status is Exit.BAD_INPUT:
            wrong = [f"{r.case}: {r.reason}" for r in results if r.bad_input]
            complain(wrong[0] if wrong else "No case could run.")
        return status

    def print_all_results(self) -> None:
        say(self.console, ALL_RESULTS + json.dumps([r.model_dump() for r in self.results]))


def run_suite(
    chosen: list[CaseFile] | Callable[[Workers], tuple[list[CaseFile], list[Tried]]],
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    console: Console | None = None,
) -> Suite:
    """`chosen` is a function where only the target can say which cases there are.

    Beside the cases to run, it returns the results of those that cannot be.
    """
    outputs = options.outputs()
    console = console or outputs.console
    settings = parse_settings(options.settings or [])

    def with_settings(files: list[CaseFile]) -> list[CaseFile]:
        return [file.with_engine(settings) if settings else file for file in files]

    files = [] if callable(chosen) else with_settings(chosen)
    session = Session(run)
    finished: dict[str, Tried] = {}
    untried: list[Tried] = []
    interrupted = False
    with session.workers(target) as workers:
        version = workers.target.version
        try:
            if callable(chosen):
                files, untried = chosen(workers)
                files = with_settings(files)
            for tried, trace in session.run(workers, files, options.expect_known, options.trace):
                finished[tried.result.case] = tried
                for line in trace:
                    say(console, line.replace(TRACE, f"{TRACE}case={tried.result.case} ", 1))
        except KeyboardInterrupt:
            interrupted = True
    done = [finished[file.name] for file in files if file.name in finished]
    console.print()
    return Suite(console, outputs, version, decide(done + untried, interrupted))


def run_all(
    files: list[CaseFile],
    left_out: dict[str, list[str]],
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
) -> Exit:
    suite = run_suite(files, target, run, options)
    print_summary(suite.console, suite.results)
    if left_out:
        suite.console.print()
        say(suite.console, words.left_out(left_out))
    status = suite.finish()
    if options.trace:
        suite.print_all_results()
    return status


def run_one(file: CaseFile, target: TargetOptions, run: RunOptions, options: CaseOptions) -> Exit:
    suite = run_suite([file], target, run, options)
    if file.case.summary:
        say(suite.console, file.case.summary + "\n")
    for result in suite.results:
        print_detail(suite.console, result, with_conditions=options.trace)
        print_cache(suite.console, result)
    return suite.finish()
