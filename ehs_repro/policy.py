"""Decides the final verdicts and the exit status of every command.

A worker reports only the cause of each result. This module compares the result with what was
expected, such as recorded bugs and recorded skips.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .cases import BugRecord
from .errors import Exit
from .identity import follows_from, is_left_by_an_abort, matches_bug
from .outcomes import CAUSES
from .results import Answer, Cause, Gap, Result

_ANSWERS: dict[Exit, Answer] = {
    Exit.PASSED: "safe",
    Exit.FAILED: "unsafe",
    Exit.BAD_INPUT: "will-not-start",
}


@dataclass(frozen=True)
class Expected:
    """What the records and the command line say about a case before it runs."""

    release: str
    unsupported_features: Collection[str] = ()
    """The features that the records list as unsupported in this release."""
    bugs: Collection[BugRecord] = ()
    """Bugs whose findings are accepted. Each one that affects the release must also occur."""
    ignored: Collection[str] = ()
    """The names of bugs whose findings are accepted, but which need not occur."""
    warns_of_aborts: bool = False
    """Whether to accept findings in the file that an aborted request leaves behind."""
    is_optional: bool = False
    """Whether a sweep or a search chose the model, so that it may be skipped if it cannot run."""
    had_verdict: bool = False
    """Whether the records say that the model reaches a verdict on this release."""
    is_generated: bool = False
    """Whether a search generated the settings, in which case vLLM may rightly refuse some."""
    has_to_start: bool = False
    """Whether the case represents a user's server, so that a refusal is bad input, not a skip."""


class ResultWithExpectation(NamedTuple):
    """A result as it came from the run, with the expectations to compare it with."""

    result: Result
    expected: Expected


class Decision(NamedTuple):
    """A command's results with their final verdicts, and its exit status."""

    results: list[Result]
    status: Exit


def decide(case_results: Iterable[ResultWithExpectation], interrupted: bool = False) -> Decision:
    """Give each result its final verdict, and compute the exit status."""
    results = [with_final_verdict(each) for each in case_results]
    return Decision(results, Exit.INTERRUPTED if interrupted else status_of(results))


def status_of(judged_results: Iterable[Result]) -> Exit:
    """Return the exit status for results that already have their final verdicts."""
    return exit_status([_cause_for_exit_status(result) for result in judged_results])


def with_final_verdict(case_result: ResultWithExpectation) -> Result:
    """Return the result with its final verdict, after comparing it with the expectations."""
    result, expected = case_result
    result = _compare_with_recorded_skips(result, expected)
    result = _reclassify_if_not_run(result, expected)
    result = _compare_with_recorded_bugs(result, expected)
    # A known failure must not hide a follow-up run that had no verdict.
    if result.accepted and result.gaps:
        gap = result.gaps[0]
        return _with_cause(result, gap.cause, gap.reason, expectation=None)
    return result


def exit_status(causes: Collection[Cause | None]) -> Exit:
    """Return the exit status for the causes of a command's results, where None means a pass."""
    if "bad-input" in causes:
        return Exit.BAD_INPUT
    if "vllm" in causes:
        return Exit.FAILED
    if any(CAUSES[cause].verdict == "error" for cause in causes):
        return Exit.NO_VERDICT
    return Exit.PASSED if None in causes else Exit.BAD_INPUT  # No case could run.


def worst_of(earlier: Result | None, later: Result) -> Result:
    """Return the worse of two results of one canary scenario, or the later one if they tie."""
    best_first = ["skip", "pass", "error", "fail"]
    return max(filter(None, (later, earlier)), key=lambda each: best_first.index(each.verdict))


def answer_of(status: Exit) -> Answer:
    """Return the answer about a server that `check` prints for this exit status."""
    return _ANSWERS.get(status, "not-tested")


def status_for_git(status: Exit, depends_on_commit: bool) -> Exit:
    """Translate an exit status for `git bisect run`, which would read 2 and 3 as a bad commit.

    Those two statuses skip the commit if the problem may be specific to it, and otherwise abort the
    bisection.
    """
    if status not in (Exit.BAD_INPUT, Exit.NO_VERDICT):
        return status
    return Exit.BISECT_SKIP if depends_on_commit else Exit.BISECT_ABORT


def outcome(cause: Cause | None, reason: str) -> dict[str, Any]:
    """Return the `Result` fields that follow from a cause, including the verdict."""
    verdict = CAUSES[cause].verdict
    fields = {"cause": cause, "reason": reason, "verdict": verdict}
    return fields | {"bad_input": cause == "bad-input"} | ({} if cause else {"max_abs_diff": 0.0})


def _with_cause(result: Result, cause: Cause, reason: str, **changes: Any) -> Result:
    """Return a copy of the result with a new cause and reason."""
    return result.changed(**outcome(cause, reason) | {"max_abs_diff": None} | changes)


def _cause_for_exit_status(result: Result) -> Cause | None:
    """Return the cause that the result contributes to the exit status.

    An accepted failure counts as a pass. A recorded bug that did not occur counts as a failure.
    """
    if result.expectation == "missing":
        return "vllm"
    return None if result.accepted else result.cause


def _compare_with_recorded_skips(result: Result, expected: Expected) -> Result:
    """Report a harness error if the result names an unsupported feature that no record lists.

    It is more likely that vLLM renamed something than that it dropped the feature. A failed result
    stays failed, and gets the error as an entry in `gaps`.
    """
    unrecorded = [
        feature for feature in result.lacks if feature not in expected.unsupported_features
    ]
    if not unrecorded:
        return result
    why = result.reason if result.skipped else f"vLLM does not seem to support {unrecorded[0]}."
    reason = (
        "The case would be skipped, but no such skip is recorded for this vLLM release, so vLLM "
        f"may have renamed something that ehs-repro uses. The reason for the skip: {why}"
    )
    if result.failed:
        gaps = [*result.gaps, Gap(cause="harness", reason=reason)]
        return result.changed(gaps=gaps)
    return _with_cause(result, "harness", reason)


def _reclassify_if_not_run(result: Result, expected: Expected) -> Result:
    """Adjust a result that did not run, according to who chose its model and settings.

    A model or setting that a sweep or search chose becomes a skip, unless the records say that the
    model reaches a verdict. A skip of a user's own server configuration becomes bad input.
    """
    is_unknown = result.bad_input and bool(result.missing)
    cannot_run = CAUSES[result.cause].model_cannot_run or is_unknown
    if expected.is_optional and cannot_run and expected.had_verdict:
        reason = (
            f"This model is recorded to pass or fail, but now cannot be tested. {result.reason}"
        )
        return result.changed(reason=reason)
    if expected.is_optional and (cannot_run or result.cause == "no-config"):
        return _with_cause(result, "not-applicable", result.reason)
    if expected.is_generated and result.refused_keys:
        return _with_cause(result, "not-applicable", result.reason)
    if expected.has_to_start and result.skipped:
        return _with_cause(result, "bad-input", result.reason)
    return result


def _compare_with_recorded_bugs(result: Result, expected: Expected) -> Result:
    """Set `expectation` by comparing the findings with the recorded bugs.

    A failure is "known" only if a recorded bug explains every finding and every recorded bug
    occurred. Unexplained findings are moved to the front.
    """
    bugs = [bug for bug in expected.bugs if bug.affects(expected.release)]
    if result.failed and _is_ignored(result, expected):
        return result.changed(expectation="known")
    # Whether a model has a reference depends on the Transformers version installed with vLLM.
    is_excused = result.skipped and expected.is_optional
    if not bugs or result.errored or is_excused:
        return result
    if not result.failed:
        return result.changed(expectation="missing")
    pairs = [
        (finding, bug)
        for finding in result.findings
        for bug in bugs
        if matches_bug(finding, result, bug, expected.release)
        or (finding.cured_by and finding.bug == bug.name)
    ]
    others = [
        finding
        for finding in result.findings
        if not any(finding is known or follows_from(finding, known) for known, _ in pairs)
    ]
    is_known = not others and {bug.name for _, bug in pairs} == {bug.name for bug in bugs}
    findings = others + [finding for finding in result.findings if finding not in others]
    expectation = "known" if is_known else "different"
    return result.changed(expectation=expectation, findings=findings)


def _is_ignored(result: Result, expected: Expected) -> bool:
    """Return True if every finding is an ignored bug or an accepted leftover of an abort.

    A failure to start the engine is never accepted, because nothing else was tested.
    """
    has_started = bool(result.requests)
    accepted = [
        finding.bug in expected.ignored
        or (expected.warns_of_aborts and is_left_by_an_abort(finding, result))
        for finding in result.findings
    ]
    return has_started and bool(accepted) and all(accepted)
