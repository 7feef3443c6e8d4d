"""Runs a set of cases, decides their verdicts and writes the reports.

`run-all`, `case`, `models` and `fix --apply` all use this module.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console

from ..catalog.loading import CaseFile
from ..catalog.parsing import parse_settings
from ..errors import Exit
from ..formats.protocol import ALL_RESULTS, TRACE
from ..options import CaseOptions, InstallationOptions, RunOptions
from ..policy import Decision, ResultWithExpectation, decide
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
    """The results of a finished set of cases, and where to report them."""

    console: Console
    outputs: Outputs
    version: str
    decision: Decision

    @property
    def results(self) -> list[Result]:
        return self.decision.results

    def finish(self) -> Exit:
        """Print the summary line, write the reports, and return the exit status."""
        version, (results, status) = self.version, self.decision
        self.console.print()
        if untested_notice := later_than_tested(version):
            for line in [untested_notice, *words.missing_name_lines(results)]:
                say(self.console, line, "yellow")
        stopped = "Interrupted. " if status is Exit.INTERRUPTED else ""
        say(self.console, f"{stopped}vLLM {version}: {words.verdict_counts(results)}.", "bold")
        self.outputs.write_results(version, results, untested_notice)
        if status is Exit.BAD_INPUT:
            wrong = [f"{r.case}: {r.reason}" for r in results if r.bad_input]
            complain(wrong[0] if wrong else "No case could run, because all of them were skipped.")
        return status


def run_suite(
    chosen: list[CaseFile]
    | Callable[[Workers], tuple[list[CaseFile], list[ResultWithExpectation]]],
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    console: Console | None = None,
) -> Suite:
    """Run the cases on the vLLM under test. After Ctrl-C, return the results so far.

    `chosen` is a list of cases, or a function if the list depends on the vLLM under test. The
    function returns the cases to run, and ready-made results for the cases that cannot run.
    """
    outputs = options.outputs()
    console = console or outputs.console
    settings = parse_settings(options.settings or [])

    def with_settings(files: list[CaseFile]) -> list[CaseFile]:
        return [file.with_engine(settings) if settings else file for file in files]

    files = [] if callable(chosen) else with_settings(chosen)
    session = Session(run)
    finished: dict[str, ResultWithExpectation] = {}
    untestable: list[ResultWithExpectation] = []
    interrupted = False
    with session.workers(vllm_options) as workers:
        version = workers.installation.version
        try:
            if callable(chosen):
                files, untestable = chosen(workers)
                files = with_settings(files)
            for case_result, trace in session.run(
                workers, files, options.expect_known, options.trace
            ):
                finished[case_result.result.case] = case_result
                for line in trace:
                    say(console, line.replace(TRACE, f"{TRACE}case={case_result.result.case} ", 1))
        except KeyboardInterrupt:
            interrupted = True
    done = [finished[file.name] for file in files if file.name in finished]
    console.print()
    return Suite(console, outputs, version, decide(done + untestable, interrupted))


def run_all(
    files: list[CaseFile],
    left_out: dict[str, list[str]],
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
) -> Exit:
    """Run the cases, print a summary table, and return the exit status.

    `left_out` maps the flags "--open" and "--slow" to the names of the cases that were omitted
    because that flag was not given. The summary mentions them.
    """
    suite = run_suite(files, vllm_options, run, options)
    print_summary(suite.console, suite.results)
    if left_out:
        suite.console.print()
        say(suite.console, words.left_out(left_out))
    status = suite.finish()
    if options.trace:
        # One line of JSON, after a fixed prefix that scripts can search for.
        say(suite.console, ALL_RESULTS + json.dumps([r.model_dump() for r in suite.results]))
    return status


def run_one(
    file: CaseFile, vllm_options: InstallationOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    """Run one case, and print its requests, its faults and a map of the KV cache blocks."""
    suite = run_suite([file], vllm_options, run, options)
    if file.case.summary:
        say(suite.console, file.case.summary + "\n")
    for result in suite.results:
        print_detail(suite.console, result, with_conditions=options.trace)
        print_cache(suite.console, result)
    return suite.finish()
