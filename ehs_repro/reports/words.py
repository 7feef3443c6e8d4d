"""The wording that the table, Markdown and JUnit share."""

import re
from collections import Counter

from ..formats.search_results import Checked
from ..results import Finding, Result, describe_rows
from ..system.redaction import redact

COLUMNS = ("case", "verdict", "max_abs_diff", "wrong", "last_row_sum", "seconds")
_READABLE_SUM = 1e9  # A stamped row holds hashes, whose sum tells a reader nothing.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey and XML forbids.

    Secrets are redacted here too, since wrapping or escaping would make them unrecognisable.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], redact(text))


def number(value: float | None) -> str:
    return "-" if value is None else str(float(f"{value:.6g}"))


def label(result: Result) -> str:
    return "known" if result.accepted else result.verdict


def cells(result: Result) -> tuple[str, ...]:
    """The sum is that of the first wrong request, or else of the first request."""
    wrong = [request for request in result.requests if request.mismatch_rows]
    shown = next(iter(wrong + result.requests), None)
    total = shown.last_row_sum if shown else None
    where: str = result.findings[0].kind if result.findings else ""
    if wrong:
        where = f"req {wrong[0].request_index} {describe_rows(wrong[0].mismatch_rows)}"
    return (
        result.case,
        label(result),
        number(result.max_abs_diff),
        where,
        number(total if total is not None and abs(total) < _READABLE_SUM else None),
        f"{result.seconds:.1f}",
    )


def setting(result: Result | Checked) -> str:
    """A sentence on what it ran on, and what it was held to."""
    references = {"transformers": "Transformers", "vllm": "vLLM alone, with no extraction"}
    parts = {
        "card": result.card,
        "attention": result.attention_backend,
        "weights": result.quantization,
        "reference": references.get(result.reference or ""),
    }
    said = "; ".join(f"{name}: {value}" for name, value in parts.items() if value)
    return f"{said[0].upper()}{said[1:]}." if said else ""


def _with_its_bug(finding: Finding) -> str:
    return f"{finding.message} [{finding.bug}]" if finding.bug else finding.message


def what_is_missing(results: list[Result]) -> list[str]:
    """A line for each case that lacks a verdict for want of a stand-in or of a name in vLLM."""
    return [
        f"{result.case} has no verdict, for want of {result.missing}."
        for result in results
        if result.missing and result.errored and not result.bad_input
    ]


def explanations(result: Result, most: int | None = 3) -> list[str]:
    """Each distinct kind of finding, however many there are, and then repeats up to `most`."""
    kinds: dict[object, Finding] = {}
    repeats = [f for f in result.findings if kinds.setdefault((f.kind, f.cause), f) is not f]
    shown = [*kinds.values(), *repeats][: most and max(most, len(kinds))]
    lines = [*map(_with_its_bug, shown)]
    if hidden := len(result.findings) - len(lines):
        lines.append(f"And {hidden} more; `ehs-repro case` and --json show all.")
    if result.errored or (not lines and not result.passed):
        lines.insert(0, result.reason)
    lines += [gap.reason for gap in result.gaps if gap.reason != result.reason]
    if result.expectation == "missing":
        lines.append("The case records a failure on this release, but it did not fail.")
    elif result.expectation == "different":
        lines.append("These are not the symptoms that the case records for this release.")
    return lines


def left_out(by_option: dict[str, list[str]]) -> str:
    kinds = {"--open": "Open bugs", "--slow": "Slow cases"}
    return "\n".join(
        f"{kinds[option]}, not run without {option}: {', '.join(names)}."
        for option, names in by_option.items()
    )


def tally(results: list[Result]) -> str:
    counts = Counter(map(label, results))
    others = {"known": "failed as recorded", "skip": "skipped", "error": "without a verdict"}
    parts = [f"{counts['pass']} passed", f"{counts['fail']} failed"]
    parts += [f"{counts[name]} {text}" for name, text in others.items() if counts[name]]
    if missing := sum(result.expectation == "missing" for result in results):
        parts.append(f"{missing} without the recorded failure")
    return ", ".join(parts)
