"""The entry point of `check`, which tests a scaled-down copy of the user's `vllm serve` setup.

If it finds bugs, it also tests flags and fixes that avoid them.
"""

import copy
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..catalog import records, shipped
from ..catalog.fixes import diffs_of
from ..catalog.loading import load_case
from ..catalog.parsing import read_text
from ..errors import (
    Exit,
    InputError,
    NoVerdictError,
    SavesNothingError,
    WillNotStartError,
    did_you_mean,
)
from ..formats.search_results import (
    Advice,
    Checked,
    DrafterInputs,
    Failure,
    Reported,
    SearchStatistics,
)
from ..options import GpuModelChoice, InstallationOptions, RunOptions, SearchOptions
from ..policy import Expected, ResultWithExpectation, answer_of, decide, outcome, with_final_verdict
from ..reports.console import err, progress
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Cause, Finding, Result
from ..runner.workers import Workers
from ..search import running as hunting
from ..session import Session
from ..system.redaction import remember_arguments, remember_yaml
from . import report as summary
from .advice import advise
from .arguments import accept_arguments
from .changes import Variables, sort_variables
from .command_line import CommandLine, serve_arguments_in, split_pasted, split_variables
from .drafter_inputs import DrafterComparison, TrainedDrafter, load_drafter
from .server import ServerCheck
from .workloads import search_configurations

_EFFECTS_WORST_FIRST = (
    "corrupts-data",
    "kills-engine",
    "spoils-drafts",
    "leaves-debris",
    "wastes-time",
)


@dataclass
class _Check:
    """One invocation of `check`, with its options and workers."""

    session: Session
    workers: Workers
    outputs: Outputs
    search: SearchOptions
    expected: Expected
    replay_options: list[str]
    python: str
    """The server's interpreter, as the suggested `ehs-repro fix` command should name it."""
    scaled_only: bool
    seconds: float
    """How long to run random workloads."""
    drafter: str | None
    """The value of --drafter."""

    def run(self, command: CommandLine, variables: Variables) -> Exit:
        """Check the `vllm serve` command, write the reports, and return the exit status."""
        release = self.expected.release
        with progress(f"Validating the arguments with vLLM {release}."):
            arguments = accept_arguments(
                self.workers, command.arguments, self.session.options.timeout
            )
            drafter = load_drafter(self.drafter, arguments) if self.drafter else None
            server = ServerCheck(self.session, self.workers, arguments)
        server.plan.not_run += variables.not_run
        statistics, interrupted = self._run_workloads(self.session, server)
        reported = self._reported(statistics)
        checked = server.summary()
        if drafter and not interrupted:
            checked.drafter = self._compare_drafter(drafter, server, command)
        compared = [*self._as_results(checked.drafter)]
        decision = hunting.decision_on(statistics, reported, self.expected, interrupted, compared)
        checked.changed_arguments += variables.changes
        checked.answer = answer_of(decision.status)
        checked.why = summary.why(checked, reported, decision)
        # The answer is final here, and testing the remedies takes as long again.
        summary.print_answer(self.outputs.console, checked)
        reported = reported if interrupted else server.with_remedies(reported)
        if checked.answer == "unsafe":
            checked.advice = self._advice(command, reported)
        if checked.advice and checked.drafter and not checked.drafter.matches:
            checked.advice = replace(
                checked.advice,
                is_confirmed=False,
                remaining=[*checked.advice.remaining, "the drafter's inputs"],
            )
        summary.print_details(self.outputs.console, checked, statistics, reported)
        checked.changes += [each.sentence for each in checked.changed_arguments]
        return hunting.finish(
            self.outputs,
            self.search.seed,
            release,
            statistics,
            reported,
            decision,
            summary.lists_for_ci(checked),
            **asdict(checked),
        )

    def _compare_drafter(
        self, drafter: TrainedDrafter, server: ServerCheck, command: CommandLine
    ) -> DrafterInputs:
        comparison = DrafterComparison(drafter, server.plan, server.export_states)
        with progress("Comparing the saved hidden states with those that your drafter is fed."):
            return comparison.compare(command, self.session.options.at_once)

    def _as_results(self, inputs: DrafterInputs | None) -> Iterator[ResultWithExpectation]:
        """Yield the outcome of --drafter as a result, so that it counts towards the answer."""
        if inputs is None:
            return
        causes: dict[bool | None, Cause | None] = {True: None, False: "vllm", None: "no-evidence"}
        cause = causes[inputs.matches]
        wrong = Finding(kind="wrong-drafter-input", message=inputs.reason)
        findings = [wrong] if cause == "vllm" else []
        result = Result(case="drafter", findings=findings, **outcome(cause, inputs.reason))
        yield ResultWithExpectation(result, Expected(self.expected.release))

    def _run_workloads(
        self, session: Session, server: ServerCheck
    ) -> tuple[SearchStatistics, bool]:
        """Run the user's server, tests at the real limits, and random workloads.

        Return the combined statistics, and whether the user pressed Ctrl-C. The model runs first,
        so that a model which vLLM refuses is reported without waiting for the random workloads.
        """
        server.run_fixed_tests(model_stats := SearchStatistics(), self.scaled_only)
        configurations = search_configurations(self.search.seed, server.plan.cases)
        statistics, interrupted = hunting.search(
            session, self.workers, configurations, self.seconds, minimizes_engine=False
        )
        try:
            if not interrupted:
                server.drop_failures_without_extraction(statistics)
                server.record_real_sizes(statistics)
        except KeyboardInterrupt:
            interrupted = True
        searched = [failure.signature for failure in statistics.failures]
        statistics.failures += [
            failure
            for failure in model_stats.failures
            if not any(each.explains(failure.signature) for each in searched)
        ]
        statistics.others += model_stats.others
        return statistics, interrupted

    def _advice(self, command: CommandLine, reported: list[Reported]) -> Advice | None:
        """Return the `vllm serve` flags and source fixes to recommend, or None if none applies.

        This repeats the whole check with the flags and fixes, to confirm that it then passes.
        Findings that the user passed to --ignore, or that are only warnings, are left out.
        """
        harmful = [each for each in reported if not (each.is_ignored or each.is_warning)]

        def retry(flags: list[str], bugs: list[str]) -> list[Failure] | None:
            remedies = ", ".join([*filter(None, [shlex.join(flags)]), *bugs])
            say(err, f"Running again to confirm these flags and fixes: {remedies}.")
            session = copy.copy(self.session)
            fixes = diffs_of([*map(records.bug, bugs)])
            session.patches = [*session.patches, *(shipped.fix_files()[fix.name] for fix in fixes)]
            try:
                words = command.arguments + flags
                arguments = accept_arguments(self.workers, words, session.options.timeout)
                server = ServerCheck(session, self.workers, arguments)
                statistics, interrupted = self._run_workloads(session, server)
                if interrupted:
                    return None
                server.replay([each.failure for each in harmful], flags, statistics)
            except WillNotStartError:
                return None
            remaining = [
                each for each in statistics.failures if not self._is_accepted(each, self.expected)
            ]
            return remaining if remaining or not statistics.reasons("error") else None

        return advise(command, self.python, harmful, retry)

    def _is_accepted(self, failure: Failure, expected: Expected) -> bool:
        """Return True if the failure should not make the check fail.

        That is so if the user passed the failure's bug to --ignore. It is also so for a fault in an
        aborted request's file, provided that `expected.warns_of_aborts` is set (no --strict).
        """
        return with_final_verdict(
            hunting.finding_as_result(Reported(failure, Path(), "", None), expected)
        ).accepted

    def _reported(self, statistics: SearchStatistics) -> list[Reported]:
        """Save each failure as a case file, and return the failures with the most harmful first.

        Each is marked if the user passed its bug to --ignore, or if it is only a warning.
        """

        def marked(each: Reported) -> Reported:
            strictly = replace(self.expected, warns_of_aborts=False)
            is_ignored = self._is_accepted(each.failure, strictly)
            is_accepted = self._is_accepted(each.failure, self.expected)
            return replace(each, is_ignored=is_ignored, is_warning=is_accepted and not is_ignored)

        reported = map(
            marked, hunting.save_findings(statistics, self.search.out, self.replay_options)
        )
        return sorted(
            reported,
            key=lambda e: (
                e.is_ignored,
                e.is_warning,
                _EFFECTS_WORST_FIRST.index(e.failure.effect),
            ),
        )

    def end_early(self, cause: Cause, reason: str) -> Exit:
        """Print the one-line verdict and write the reports, for a check that had to stop early.

        `cause` is the category of the problem, such as bad input, and `reason` describes it.
        """
        result = Result(case="arguments", **outcome(cause, reason))
        decision = decide([ResultWithExpectation(result, self.expected)])
        checked = Checked(answer=answer_of(decision.status), why=reason)
        checked.model_not_tested = reason.removesuffix(".")
        summary.print_answer(self.outputs.console, checked)
        return hunting.finish(
            self.outputs,
            self.search.seed,
            self.expected.release,
            SearchStatistics(),
            [],
            decision,
            **asdict(checked),
        )


def run_check(
    vllm_options: InstallationOptions,
    run: RunOptions,
    search: SearchOptions,
    arguments: list[str] | None,
    seconds: float,
    ignore: list[str],
    strict: bool,
    scaled_only: bool,
    drafter: str | None,
) -> Exit:
    """Test the `vllm serve` `arguments` on a scaled-down server, and return the exit status.

    Random workloads run for `seconds`. `ignore` names the known bugs to accept. With `strict`, a
    fault in an aborted request's file is a failure and not a warning. `scaled_only` skips the runs
    with the server's real length and batch limits. `drafter` names a drafter that must be fed the
    hidden states that the server saves.
    """
    outputs = hunting.outputs_for(search)
    words = split_pasted(arguments or [])
    remember_arguments(words)
    _remember_secrets_of_config_files(words)
    pasted, words = split_variables(words)
    variables = sort_variables(pasted)
    run = replace(
        run,
        env=[*(f"{name}={value}" for name, value in variables.passed.items()), *(run.env or ())],
    )
    ignored = [*map(_bug_named, ignore)]
    if run.device == "virtual":
        run = replace(run, card=run.card or GpuModelChoice.h100)
    # The replay command needs no --races: a finding's case file enables the race checker itself.
    replay_options = vllm_options.as_arguments() + replace(run, races=False).as_arguments()
    session = Session(replace(run, races=run.device == "virtual"))
    with session.workers(vllm_options) as workers:
        expected = Expected(
            workers.installation.version, ignored=ignored, warns_of_aborts=not strict
        )
        python = "YOUR_SERVERS_PYTHON" if vllm_options.vllm else str(workers.installation.python)
        check = _Check(
            session,
            workers,
            outputs,
            search,
            expected,
            replay_options,
            python,
            scaled_only,
            seconds,
            drafter,
        )
        try:
            return check.run(CommandLine(serve_arguments_in(words), pasted), variables)
        except SavesNothingError as error:
            return check.end_early("vllm", str(error))
        except (WillNotStartError, NoVerdictError) as error:
            is_refusal = isinstance(error, WillNotStartError)
            check.end_early("bad-input" if is_refusal else "harness", str(error))
            raise


def _remember_secrets_of_config_files(arguments: list[str]) -> None:
    """Register the secrets in any YAML config file among the arguments, to redact them from output.

    An unreadable file is skipped here, because vLLM's parser reports it later.
    """
    for word in arguments:
        if word.endswith((".yaml", ".yml")):
            with suppress(InputError):
                remember_yaml(read_text(Path(word.removeprefix("--config="))))


def _bug_named(name: str) -> str:
    """Return the known bug's name for an --ignore value, which names a bug or a test case.

    A case stands for the first bug in its `bugs` list. Raise InputError for an unknown name.
    """
    if name in shipped.bug_files():
        return name
    if name in shipped.case_files():
        return next((bug.name for bug in load_case(name).case.bugs), name)
    known = [*shipped.bug_files(), *shipped.case_files()]
    raise InputError(
        f"--ignore {name}: no such bug is recorded.{did_you_mean(name, known)} "
        "`ehs-repro fix` lists the known bugs."
    )
