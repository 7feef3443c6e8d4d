"""Decides the final verdicts and the exit status of every command.

A worker process reports only what happened in its run. This module compares that with what is known
about the vLLM release from cases/records: its bugs, the features that it does not support, and the
models that ran on it before.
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
    """Which failures and skips of a case are acceptable, given the vLLM release and the options."""

    release: str
    unsupported_features: Collection[str] = ()
    """The features, such as "chunked-prefill", that this release is known not to support.

    They come from cases/records/skips.toml. A case that needs one may be skipped.
    """
    bugs: Collection[BugRecord] = ()
    """The known bugs that may make the case fail. Each that affects the release must occur."""
    ignored: Collection[str] = ()
    """The names of known bugs that may make the case fail, but need not occur."""
    warns_of_aborts: bool = False
    """Whether to accept findings in the file that an aborted request leaves behind."""
    is_optional: bool = False
    """Whether the case may be skipped if its model cannot run, as when the user did not name it."""
    had_verdict: bool = False
    """Whether cases/records/verdicts has a result for the model on this release.

    Such a model is known to run, so it must not be skipped.
    """
    is_generated: bool = False
    """Whether a search generated the settings, in which case vLLM may rightly refuse some."""
    has_to_start: bool = False
    """Whether the settings are those of the user's server.

    If so, vLLM's refusal to start with them counts as bad input, not as a skip.
    """


class ResultWithExpectation(NamedTuple):
    """A case's result as the run produced it, with the failures and skips acceptable for it."""

    result: Result
    expected: Expected


class Decision(NamedTuple):
    """A command's results with their final verdicts, and its exit status."""

    results: list[Result]
    status: Exit


def decide(case_results: Iterable[ResultWithExpectation], interrupted: bool = False) -> Decision:
    """Give each result its final verdict, and compute the exit status.

    A final verdict takes into account which failures and skips were expected of the case. The
    status is INTERRUPTED if `interrupted`, whatever the verdicts.
    """
    results = [with_final_verdict(each) for each in case_results]
    return Decision(results, Exit.INTERRUPTED if interrupted else status_of(results))


def status_of(judged_results: Iterable[Result]) -> Exit:
    """Return the exit status for results that already have their final verdicts."""
    return exit_status([_cause_for_exit_status(result) for result in judged_results])


def with_final_verdict(case_result: ResultWithExpectation) -> Result:
    """Return a case's result, adjusted for the failures and skips that were expected of the case.

    A skip for a feature that this vLLM release should have becomes an error. An error becomes a
    skip if the model cannot run and the user did not ask for it by name. The result's `expectation`
    field is set to say whether the findings are exactly the expected known bugs.
    """
    result, expected = case_result
    result = _compare_with_recorded_skips(result, expected)
    result = _reclassify_if_not_run(result, expected)
    result = _compare_with_recorded_bugs(result, expected)
    # An expected failure must not hide an extra run, such as on two ranks, that ended in an error.
    if result.accepted and result.gaps:
        gap = result.gaps[0]
        return _with_cause(result, gap.cause, gap.reason, expectation=None)
    return result


def exit_status(causes: Collection[Cause | None]) -> Exit:
    """Return a command's exit status, given why each of its results did not pass (None if it did).

    Bad input (2) takes priority, then a failure of vLLM (1), then an error (3). If every result is
    a skip, the status is also 2.
    """
    if "bad-input" in causes:
        return Exit.BAD_INPUT
    if "vllm" in causes:
        return Exit.FAILED
    if any(CAUSES[cause].verdict == "error" for cause in causes):
        return Exit.NO_VERDICT
    return Exit.PASSED if None in causes else Exit.BAD_INPUT  # Every case was skipped.


def worst_of(earlier: Result | None, later: Result) -> Result:
    """Return the worse of two results of the same `ehs-repro canary` test, or `later` on a tie.

    From best to worst, the verdicts are skip, pass, error and fail.
    """
    best_first = ["skip", "pass", "error", "fail"]
    return max(filter(None, (later, earlier)), key=lambda each: best_first.index(each.verdict))


def answer_of(status: Exit) -> Answer:
    """Return `check`'s answer for an exit status: safe, unsafe, will-not-start or not-tested."""
    return _ANSWERS.get(status, "not-tested")


def status_for_git(status: Exit, depends_on_commit: bool) -> Exit:
    """Translate an exit status for `git bisect run`, which would read 2 and 3 as a bad commit.

    Statuses 2 (bad input) and 3 (an error) become 125 (skip this commit) if `depends_on_commit`,
    which means that another commit might not have the problem. Otherwise they become 128 (abort the
    bisection). Other statuses are unchanged.
    """
    if status not in (Exit.BAD_INPUT, Exit.NO_VERDICT):
        return status
    return Exit.BISECT_SKIP if depends_on_commit else Exit.BISECT_ABORT


def outcome(cause: Cause | None, reason: str) -> dict[str, Any]:
    """Return keyword arguments for `Result`: `cause`, `reason`, and the verdict that they imply.

    `cause` is the category of why the case did not pass, or None for a pass, and `reason` is the
    message for the user. The dictionary also sets `bad_input`, to whether `cause` is "bad-input",
    and for a pass sets `max_abs_diff` to 0.
    """
    verdict = CAUSES[cause].verdict
    fields = {"cause": cause, "reason": reason, "verdict": verdict}
    return fields | {"bad_input": cause == "bad-input"} | ({} if cause else {"max_abs_diff": 0.0})


def _with_cause(result: Result, cause: Cause, reason: str, **changes: Any) -> Result:
    """Return a copy of the result with a new cause and reason, and the verdict that they imply.

    `cause` is the category of why the case did not pass, and `reason` is the message for the user.
    `max_abs_diff` is cleared, and `changes` replace further fields.
    """
    return result.changed(**outcome(cause, reason) | {"max_abs_diff": None} | changes)


def _cause_for_exit_status(result: Result) -> Cause | None:
    """Return the cause (the reason for not passing) that this result gives to `exit_status`.

    That is `result.cause`, with two exceptions. A case that failed only in expected ways gives
    None, like a pass. A case that should have failed from a known bug, but did not, gives "vllm",
    like a failure.
    """
    if result.expectation == "missing":
        return "vllm"
    return None if result.accepted else result.cause


def _compare_with_recorded_skips(result: Result, expected: Expected) -> Result:
    """Turn the result into an error if vLLM lacked a feature that this release should have.

    cases/records/skips.toml lists the features that each release is known to lack. If any other
    feature seems to be missing, vLLM has probably renamed something that ehs-repro uses. If the
    case failed, it stays failed, and the error is appended to `result.gaps`, the list of its tests
    that could not be completed.
    """
    unrecorded = [
        feature for feature in result.lacks if feature not in expected.unsupported_features
    ]
    if not unrecorded:
        return result
    why = result.reason if result.skipped else f"the feature '{unrecorded[0]}' seems to be missing."
    reason = (
        "This test could not run, because vLLM seems to lack a feature that it needs. That counts "
        "as an error instead of a skip, because no such skip is recorded for this vLLM release. "
        "Probably vLLM has renamed something that ehs-repro uses. Upgrade ehs-repro, or report "
        f"this to ehs-repro's maintainers. Details: {why}"
    )
    if result.failed:
        return result.changed(gaps=[*result.gaps, Gap(cause="harness", reason=reason)])
    return _with_cause(result, "harness", reason)


def _reclassify_if_not_run(result: Result, expected: Expected) -> Result:
    """Return the result of a case that could not run as a skip or an error, as the context needs.

    If the model cannot run and the user did not ask for it by name, the error becomes a skip,
    unless the model ran on this vLLM release before. If vLLM refused settings that a random search
    generated, the result also becomes a skip. If the settings are those of the user's own server, a
    skip becomes a bad-input error. Any other result is returned unchanged.
    """
    is_unknown = result.bad_input and bool(result.missing)
    cannot_run = CAUSES[result.cause].model_cannot_run or is_unknown
    if expected.is_optional and cannot_run and expected.had_verdict:
        reason = (
            "ehs-repro could test this model on this vLLM release before, but now cannot. "
            f"{result.reason}"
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
    """Set the result's `expectation` by comparing its findings with the known bugs expected of it.

    The value is "known" if expected bugs explain all the findings and every expected bug occurred,
    or if `expected` tolerates every finding. It is "missing" if a bug was expected but the case did
    not fail, and "different" if the case failed in another way. It stays unset if no bug is
    expected on this release, if the case ended in an error, or if it was skipped and is optional.
    Findings that no expected bug explains are moved to the front.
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
    """Return True if the result has findings and `expected` tolerates all of them.

    A finding is tolerated if its bug is in `expected.ignored`. If `expected.warns_of_aborts` is
    set, so is a finding that affects only an aborted request's file. A failure to start the engine
    is never tolerated, because nothing else was tested.
    """
    has_started = bool(result.requests)
    accepted = [
        finding.bug in expected.ignored
        or (expected.warns_of_aborts and is_left_by_an_abort(finding, result))
        for finding in result.findings
    ]
    return has_started and bool(accepted) and all(accepted)
