"""The text that the terminal, Markdown and JUnit reports have in common."""

import re
from collections import Counter

from ..formats.search_results import Checked
from ..results import Finding, Result, describe_rows
from ..system.redaction import redact

COLUMNS = ("case", "verdict", "max_abs_diff", "wrong", "last_row_sum", "seconds")
# Larger sums are not shown. They come from a test model whose hidden states are hashes.
_READABLE_SUM = 1e9
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return `text` with secrets redacted and control characters escaped.

    A terminal would interpret control characters, and XML forbids them. Secrets must be redacted at
    this point, because `redact` would not recognise them after line wrapping or escaping.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], redact(text))


def number(value: float | None) -> str:
    """Format a value with six significant digits, or as "-" if there is none."""
    return "-" if value is None else str(float(f"{value:.6g}"))


def label(result: Result) -> str:
    """Return the verdict to display. It is "known" in place of "fail" for an expected failure."""
    return "known" if result.accepted else result.verdict


def cells(result: Result) -> tuple[str, ...]:
    """Return a result's row of the summary table, in the order of COLUMNS.

    The `last_row_sum` cell is the sum of the last token's saved hidden states. It comes from the
    first request with wrong saved states, or else from the first request.
    """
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


def describe_setup(result: Result | Checked) -> str:
    """Return a sentence that names the run's GPU model, backends, fusion passes and quantization.

    It also names what computed the expected hidden states, such as Transformers.
    """
    references = {"transformers": "Transformers", "vllm": "vLLM without extraction"}
    parts = {
        "GPU": result.card,
        "attention backend": result.attention_backend,
        "other backends": ", ".join(result.backends),
        "fusion passes that matched": ", ".join(result.compiler_passes),
        "weights": result.quantization,
        "reference": references.get(result.reference or ""),
    }
    text = "; ".join(f"{name}: {value}" for name, value in parts.items() if value)
    return f"{text[0].upper()}{text[1:]}." if text else ""


def missing_name_lines(results: list[Result]) -> list[str]:
    """Return a message for each case that could not run because code that it needs is missing.

    The missing code is either a vLLM module, class or function that ehs-repro uses and this vLLM
    lacks, or a GPU kernel that the virtual GPU does not implement.
    """
    return [
        f"{result.case} has no verdict, because {result.missing} is missing from this vLLM or from "
        "the virtual GPU."
        for result in results
        if result.missing and result.errored and not result.bad_input
    ]


def explanations(result: Result, most: int | None = 3) -> list[str]:
    """Return the lines that say what went wrong in a result, or why it was skipped or had an error.

    The first finding of every kind is always included. Further findings are added until `most`
    findings are shown, or all of them if `most` is None. If known bugs were expected on this vLLM
    release, and the case did not fail or failed in another way, a last line says so.
    """
    kinds: dict[object, Finding] = {}
    repeats = [f for f in result.findings if kinds.setdefault((f.kind, f.cause), f) is not f]
    shown = [*kinds.values(), *repeats][: most and max(most, len(kinds))]
    lines = [f"{each.message} [{each.bug}]" if each.bug else each.message for each in shown]
    if hidden := len(result.findings) - len(lines):
        lines.append(f"And {hidden} more. To see all findings, use `ehs-repro case` or --json.")
    if result.errored or (not lines and not result.passed):
        lines.insert(0, result.reason)
    lines += [gap.reason for gap in result.gaps if gap.reason != result.reason]
    if result.expectation == "missing":
        lines.append(
            "A known bug should make this case fail on this vLLM release, but it did not fail."
        )
    elif result.expectation == "different":
        lines.append(
            "This failure is unexpected: it does not match the known bugs that this case should "
            "show on this vLLM release."
        )
    return lines


def left_out(by_option: dict[str, list[str]]) -> str:
    """Return lines that name the cases that were not run, and the option that would run them."""
    kinds = {"--open": "Cases for unfixed bugs", "--slow": "Slow cases"}
    return "\n".join(
        f"{kinds[option]}, not run without {option}: {', '.join(names)}."
        for option, names in by_option.items()
    )


def verdict_counts(results: list[Result]) -> str:
    """Return the counts of verdicts as a phrase, such as "3 passed, 1 failed"."""
    counts = Counter(map(label, results))
    others = {"known": "failed as recorded", "skip": "skipped", "error": "without a verdict"}
    parts = [f"{counts['pass']} passed", f"{counts['fail']} failed"]
    parts += [f"{counts[name]} {text}" for name, text in others.items() if counts[name]]
    if missing := sum(result.expectation == "missing" for result in results):
        parts.append(f"{missing} did not fail although a known bug was expected")
    return ", ".join(parts)
