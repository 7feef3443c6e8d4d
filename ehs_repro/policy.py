"""From causes and expectations to verdicts and the exit status, for every command."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .cases import BugRecord
from .errors import Exit
from .identity import follows_from, is_left_by_an_abort, shows
from .outcomes import CAUSES
from .results import Answer, Cause, Gap, Result

_ANSWERS: dict[Exit, Answer] = {
    Exit.PASSED: "safe",
    Exit.FAILED: "unsafe",
    Exit.BAD_INPUT: "will-not-start",
}


@dataclass(frozen=True)
class Expected:
    """What is known or asked before a case runs."""

    release: str
    lacking: Collection[str] = ()
    """The features that the release is recorded to lack."""
    bugs: Collection[BugRecord] = ()
    """Each has to show, if it affects the release, and is then accepted."""
    ignored: Collection[str] = ()
    """The names of bugs that are accepted if they show."""
    warns_of_aborts: bool = False
    """Whether the file that an aborted request leaves is accepted."""
    is_optional: bool = False
    """Whether its model came with a sweep or a search, and nobody named it."""
    had_verdict: bool = False
    """Whether its model is recorded to have had one on this release."""
    is_generated: bool = False
    """Whether a search drew its settings, some of which vLLM may rightly refuse."""
    has_to_start: bool = False
    """Whether it stands for a user's server, which a refusal would keep from starting."""


class Tried(NamedTuple):
    result: Result
    expected: Expected


class Decision(NamedTuple):
    results: list[Result]
    status: Exit


def decide(tried: Iterable[Tried], interrupted: bool = False) -> Decision:
    results = [judged(each) for each in tried]
    return Decision(results, Exit.INTERRUPTED if interrupted else status_of(results))


def status_of(judged_results: Iterable[Result]) -> Exit:
    return exit_status([_counts_as(result) for result in judged_results])


def judged(tried: Tried) -> Result:
    """The result with its final verdict."""
    result, expected = tried
    result = _held_to_recorded_skips(result, expected)
    result = _excused_or_refused(result, expected)
    result = _against_recorded_bugs(result, expected)
    if result.accepted and result.gaps:  # A known failure hides no fault of ours.
        gap = result.gaps[0]
        return _because(result, gap.cause, gap.reason, expectation=None)
    return result


def exit_status(causes: Collection[Cause | None]) -> Exit:
    """None stands for a pass."""
    if "bad-input" in causes:
        return Exit.BAD_INPUT
    if "vllm" in causes:
        return Exit.FAILED
    if any(CAUSES[cause].verdict == "error" for cause in causes):
        return Exit.NO_VERDICT
    return Exit.PASSED if None in causes else Exit.BAD_INPUT  # Nothing could run.


def worst_of(earlier: Result | None, later: Result) -> Result:
    """Of two rounds of one scenario. Of two that are as bad, it is the later."""
    best_first = ["skip", "pass", "error", "fail"]
    return max(filter(None, (later, earlier)), key=lambda each: best_first.index(each.verdict))


def answer_of(status: Exit) -> Answer:
    """What `check` says of a server."""
    return _ANSWERS.get(status, "not-tested")


def status_for_git(status: Exit, is_of_this_commit: bool) -> Exit:
    """To `git bisect run`, 2 and 3 would mean a bad commit."""
    if status not in (Exit.BAD_INPUT, Exit.NO_VERDICT):
        return status
    return Exit.BISECT_SKIP if is_of_this_commit else Exit.BISECT_ABORT


def outcome(cause: Cause | None, reason: str) -> dict[str, Any]:
    """The fields of a result that follow from its cause."""
    verdict = CAUSES[cause].verdict
    fields = {"cause": cause, "reason": reason, "verdict": verdict}
    return fields | {"bad_input": cause == "bad-input"} | ({} if cause else {"max_abs_diff": 0.0})


def _because(result: Result, cause: Cause, reason: str, **changes: Any) -> Result:
    return result.changed(**outcome(cause, reason) | {"max_abs_diff": None} | changes)


def _counts_as(result: Result) -> Cause | None:
    if result.expectation == "missing":
        return "vllm"
    return None if result.accepted else result.cause


def _held_to_recorded_skips(result: Result, expected: Expected) -> Result:
    """Where a feature seems to be gone and no record says so, vLLM has likely renamed something."""
    unrecorded = [feature for feature in result.lacks if feature not in expected.lacking]
    if not unrecorded:
        return result
    why = result.reason if result.skipped else f"it seems to lack {unrecorded[0]}"
    reason = f"The case would skip, but no such skip is recorded for this release: {why}"
    if result.failed:
        gaps = [*result.gaps, Gap(cause="harness", reason=reason)]
        return result.changed(gaps=gaps)
    return _because(result, "harness", reason)


def _excused_or_refused(result: Result, expected: Expected) -> Result:
    is_unknown = result.bad_input and bool(result.missing)
    is_unfit = CAUSES[result.cause].model_cannot_run or is_unknown
    if expected.is_optional and is_unfit and expected.had_verdict:
        reason = f"It has had a verdict, and has lost it. {result.reason}"
        return result.changed(reason=reason)
    if expected.is_optional and (is_unfit or result.cause == "no-config"):
        return _because(result, "not-applicable", result.reason)
    if expected.is_generated and result.refused_keys:
        return _because(result, "not-applicable", result.reason)
    if expected.has_to_start and result.skipped:
        return _because(result, "bad-input", result.reason)
    return result


def _against_recorded_bugs(result: Result, expected: Expected) -> Result:
    """Every finding has to be explained, and every recorded bug has to show."""
    bugs = [bug for bug in expected.bugs if bug.affects(expected.release)]
    if result.failed and _is_ignored(result, expected):
        return result.changed(expectation="known")
    # Whether a model has a reference depends on the Transformers beside vLLM.
    is_excused = result.skipped and expected.is_optional
    if not bugs or result.errored or is_excused:
        return result
    if not result.failed:
        return result.changed(expectation="missing")
    pairs = [
        (finding, bug)
        for finding in result.findings
        for bug in bugs
        if shows(finding, result, bug, expected.release)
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
    """An engine that does not start is never accepted, as nothing else of it has been tested."""
    has_started = bool(result.requests)
    accepted = [
        finding.bug in expected.ignored
        or (expected.warns_of_aborts and is_left_by_an_abort(finding, result))
        for finding in result.findings
    ]
    return has_started and bool(accepted) and all(accepted)
