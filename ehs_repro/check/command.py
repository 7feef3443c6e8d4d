"""Reads the arguments, scales them down, searches, and tries remedies."""

import copy
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..catalog import records, shipped
from ..catalog.fixes import diffs_of
from ..catalog.loading import load_case
from ..catalog.parsing import read_text
from ..errors import Exit, InputError, NoVerdictError, WillNotStartError, did_you_mean
from ..formats.search_results import Advice, Checked, Failure, Reported, Tally
from ..options import RunOptions, SearchOptions, TargetOptions
from ..policy import Expected, Tried, answer_of, decide, judged, outcome
from ..reports.console import err
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Cause, Result
from ..runner.questions import parse_serve_arguments
from ..runner.workers import Workers
from ..search import running as hunting
from ..session import Session
from ..system.redaction import remember_yaml
from . import report as summary
from .advice import advise
from .server import UsersServer
from .workloads import check_rounds

_BY_HARM = ("corrupts-data", "kills-engine", "spoils-drafts", "leaves-debris")


@dataclass
class _Check:
    session: Session
    workers: Workers
    outputs: Outputs
    search: SearchOptions
    expected: Expected
    replay_options: list[str]
    python: str
    """As the advice is to name the server's environment."""
    scaled_only: bool

    def run(self, arguments: list[str], seconds: float) -> Exit:
        release = self.expected.release
        say(err, f"Reading the arguments with vLLM {release}'s own parser.")
        parsed = parse_serve_arguments(self.workers, arguments, self.session.options.timeout)
        server = UsersServer(self.session, self.workers, parsed)
        tally, interrupted = self._try(server, seconds)
        reported = self._reported(tally)
        reported = reported if interrupted else server.with_remedies(reported)
        decision = hunting.decision_on(tally, reported, self.expected, interrupted)
        checked = server.summary()
        checked.answer = answer_of(decision.status)
        checked.why = summary.why(checked, reported, decision)
        if checked.answer == "unsafe" and not interrupted:
            checked.advice = self._advice(arguments, reported)
        summary.print_check(self.outputs.console, checked, tally, reported)
        return hunting.finish(
            self.outputs, self.search.seed, release, tally, reported, decision, **asdict(checked)
        )

    def _try(self, server: UsersServer, seconds: float) -> tuple[Tally, bool]:
        """The tally, and whether it was interrupted. A refusal of the model comes at once."""
        server.try_the_model(own := Tally())
        rounds = check_rounds(self.search.seed, server.plan.cases)
        tally, interrupted = hunting.search(
            self.session, self.workers, rounds, seconds, shrinks_engine=False
        )
        try:
            if not interrupted:
                server.drop_what_fails_without_extraction(tally)
                if not self.scaled_only:
                    server.try_real_sizes(tally)
        except KeyboardInterrupt:
            interrupted = True
        searched = [failure.signature for failure in tally.failures]
        tally.failures += [
            failure
            for failure in own.failures
            if not any(each.explains(failure.signature) for each in searched)
        ]
        tally.others += own.others
        return tally, interrupted

    def _advice(self, arguments: list[str], reported: list[Reported]) -> Advice | None:
        harmful = [each for each in reported if not (each.is_ignored or each.is_warning)]

        def retry(flags: list[str], bugs: list[str]) -> list[Failure] | None:
            say(
                err, f"Running again with {', '.join([*filter(None, [shlex.join(flags)]), *bugs])}."
            )
            session = copy.copy(self.session)
            fixes = diffs_of([*map(records.bug, bugs)])
            session.patches = [*session.patches, *(shipped.fix_files()[fix.name] for fix in fixes)]
            try:
                parsed = parse_serve_arguments(
                    self.workers, arguments + flags, session.options.timeout
                )
                server = UsersServer(session, self.workers, parsed)
                server.try_the_model(tally := Tally())
                server.replay([each.failure for each in harmful], flags, tally)
            except WillNotStartError:
                return None
            left = [each for each in tally.failures if not self._is_accepted(each, self.expected)]
            return left if left or not tally.reasons("error") else None

        return advise(arguments, self.python, harmful, retry)

    def _is_accepted(self, failure: Failure, expected: Expected) -> bool:
        return judged(hunting.as_tried(Reported(failure, Path(), "", None), expected)).accepted

    def _reported(self, tally: Tally) -> list[Reported]:
        """The worst first."""

        def marked(each: Reported) -> Reported:
            strictly = replace(self.expected, warns_of_aborts=False)
            is_ignored = self._is_accepted(each.failure, strictly)
            is_accepted = self._is_accepted(each.failure, self.expected)
            return replace(each, is_ignored=is_ignored, is_warning=is_accepted and not is_ignored)

        reported = map(marked, hunting.save_findings(tally, self.search.out, self.replay_options))
        return sorted(
            reported, key=lambda e: (e.is_ignored, e.is_warning, _BY_HARM.index(e.failure.effect))
        )

    def end_early(self, cause: Cause, reason: str) -> None:
        """Its reports have an answer, too."""
        result = Result(case="arguments", **outcome(cause, reason))
        decision = decide([Tried(result, self.expected)])
        checked = Checked(answer=answer_of(decision.status), why=reason)
        summary.print_answer(self.outputs.console, checked)
        hunting.finish(
            self.outputs,
            self.search.seed,
            self.expected.release,
            Tally(),
            [],
            decision,
            **asdict(checked),
        )


def run_check(
    target: TargetOptions,
    run: RunOptions,
    search: SearchOptions,
    arguments: list[str] | None,
    seconds: float,
    ignore: list[str],
    strict: bool,
    scaled_only: bool,
) -> Exit:
    outputs = hunting.outputs_for(search)
    _remember_secrets_of_config_files(arguments or [])
    ignored = [*map(_bug_named, ignore)]
    # A finding's case file turns the race checker on for itself.
    replay_options = target.as_arguments() + replace(run, races=False).as_arguments()
    session = Session(replace(run, races=run.device == "virtual"))
    with session.workers(target) as workers:
        expected = Expected(workers.target.version, ignored=ignored, warns_of_aborts=not strict)
        python = "YOUR_SERVERS_PYTHON" if target.vllm else str(workers.target.python)
        check = _Check(
            session, workers, outputs, search, expected, replay_options, python, scaled_only
        )
        try:
            return check.run(_after_serve(arguments or []), seconds)
        except (WillNotStartError, NoVerdictError) as error:
            is_refusal = isinstance(error, WillNotStartError)
            check.end_early("bad-input" if is_refusal else "harness", str(error))
            raise


def _remember_secrets_of_config_files(arguments: list[str]) -> None:
    """A file that cannot be read is reported later, by vLLM's parser."""
    for word in arguments:
        if word.endswith((".yaml", ".yml")):
            with suppress(InputError):
                remember_yaml(read_text(Path(word.removeprefix("--config="))))


def _bug_named(name: str) -> str:
    """The name of the record, given that or the name of a case that is about it."""
    if name in shipped.bug_files():
        return name
    if name in shipped.case_files():
        return next((bug.name for bug in load_case(name).case.bugs), name)
    known = [*shipped.bug_files(), *shipped.case_files()]
    raise InputError(f"--ignore {name}: no such bug is recorded.{did_you_mean(name, known)}")


def _after_serve(words: list[str]) -> list[str]:
    """People paste the whole command, as `vllm serve` or as `python -m vllm... serve`."""
    for at, word in enumerate(words[:4]):
        if word == "serve" and (not at or Path(words[at - 1]).name.partition(".")[0] == "vllm"):
            return words[at + 1 :]
    return words
