"""Results against recorded failures, and the exit status they give."""

from ..cases import Case, Symptom
from ..errors import Exit
from ..results import Finding, Result


def is_misplaced(finding: Finding) -> bool:
    """Which of these a row from elsewhere is, is an accident of what was nearby."""
    is_a_draft = finding.kind == "wrong-values" and "computed as" in finding.message
    return is_a_draft or finding.kind in ("other-request", "shifted", "leftover", "padding")


def follows_from(finding: Finding, earlier: Finding) -> bool:
    """Whether it is only another trace of the same damage to the same request."""
    if finding.request != earlier.request:
        return False
    if earlier.kind == "wrong-tokens":  # The wrong token's row is written, and written again.
        return finding.kind == "cache-damage" and finding.cause != "padding-write"
    # Without its cached rows, a file is out of place. It is short, or it starts with the uncached
    # rows and goes on with whatever a graph's padding points to.
    starts_late = earlier.kind == "shifted" and earlier.rows[:1] == [0] != finding.rows[:1]
    lacks_its_start = "prefix-hit" in earlier.edges and (
        earlier.kind == "missing-rows" or starts_late
    )
    is_other_row = is_misplaced(finding) or finding.kind in ("zeros", "wrong-context")
    return lacks_its_start and is_other_row and not finding.cause


def unexplained(findings: list[Finding], symptoms: list[Symptom]) -> list[Finding]:
    matching = [each for each in findings if any(symptom.matches(each) for symptom in symptoms)]
    return [
        finding
        for finding in findings
        if finding not in matching and not any(follows_from(finding, each) for each in matching)
    ]


def apply_expectation(result: Result, case: Case, release: str) -> Result:
    """Every finding has to be explained, and every recorded bug has to show.

    A fault of the harness is never what was expected.
    """
    known = case.known_failures(release)
    if not known or result.verdict == "error":
        return result
    if result.verdict == "skip" and case.has_architecture:
        return result  # Whether there is a reference depends on the Transformers beside vLLM.
    if result.verdict != "fail":
        return result.model_copy(update={"expectation": "missing"})
    shown = {each.name for each in known if any(map(each.symptom.matches, result.findings))}
    others = unexplained(result.findings, [each.symptom for each in known])
    is_known = not others and shown == {each.name for each in known}
    findings = others + [finding for finding in result.findings if finding not in others]
    expectation = "known" if is_known else "different"
    return result.model_copy(update={"expectation": expectation, "findings": findings})


def exit_status(results: list[Result]) -> Exit:
    if any(result.bad_input for result in results):
        return Exit.BAD_INPUT
    failed = any(result.verdict == "fail" and not result.accepted for result in results)
    if failed or any(result.expectation == "missing" for result in results):
        return Exit.FAILED
    if any(result.verdict == "error" for result in results):
        return Exit.NO_VERDICT
    return Exit.BAD_INPUT if all(result.verdict == "skip" for result in results) else Exit.PASSED
