"""Results against recorded failures, and the exit status they give."""

from ..cases import Case
from ..errors import Exit
from ..results import Result


def apply_expectation(result: Result, case: Case, release: str) -> Result:
    """A fault of the harness is never what was expected."""
    known = case.known_failure(release)
    if known is None or result.verdict == "error":
        return result
    if result.verdict != "fail":
        expectation = "missing"
    elif any(known.symptom.matches(finding) for finding in result.findings):
        expectation = "known"
    else:
        expectation = "different"
    return result.model_copy(update={"expectation": expectation})


def exit_status(results: list[Result]) -> Exit:
    if any(result.bad_input for result in results):
        return Exit.BAD_INPUT
    failed = any(result.verdict == "fail" and not result.accepted for result in results)
    if failed or any(result.expectation == "missing" for result in results):
        return Exit.FAILED
    if any(result.verdict == "error" for result in results):
        return Exit.NO_VERDICT
    return Exit.BAD_INPUT if all(result.verdict == "skip" for result in results) else Exit.PASSED
