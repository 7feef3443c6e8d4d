"""A failure, or the end of a bisection, as text to paste into an issue."""

import shlex

from packaging.version import Version

from ..cases import BugRecord
from ..formats.search_results import Boundary
from ..results import Result
from . import words
from .documents import markdown_table, markdown_text


def bisect_report(
    boundary: Boundary[Version], results: dict[Version, Result], replay: list[str]
) -> str:
    before, after = boundary.last_same, boundary.first_different
    broke = results[after].failed
    failing = after if broke else before
    result = results[failing]
    change = "starts to fail" if broke else "is fixed"
    paragraphs = [
        f"### {markdown_text(result.case)} {change} in vLLM {after}",
        f"On {failing}: {markdown_text(result.reason)}",
        markdown_table(
            ("vLLM", "verdict"), [(str(r), results[r].verdict) for r in sorted(results)]
        ).rstrip(),
        f"Changes: https://github.com/vllm-project/vllm/compare/v{before}...v{after}",
        f"To reproduce (device: {result.device}):",
        f"    {shlex.join([*replay, '--vllm', str(failing)])}",
    ]
    if boundary.untestable:
        skipped = ", ".join(map(str, boundary.untestable))
        paragraphs.insert(3, f"The change may be in {skipped}, where the case could not run.")
    return "\n" + "\n\n".join(paragraphs) + "\n"


def bug_report(
    result: Result,
    version: str,
    records: list[BugRecord],
    replay: list[str],
    script: str,
    seen: str,
    diff: str,
) -> str:
    """`seen` says what came of running the script, or why there is none."""
    first = next(iter(records), None)
    causes = [
        f"{markdown_text(record.cause)}"
        + (f" See {record.report}." if record.report else "")
        + "".join(f" {url} {markdown_text(how)}." for url, how in record.related.items())
        for record in records
    ]
    sources = sorted({finding.source for finding in result.findings if finding.source})
    traced = (
        f"It was traced to {markdown_text(', '.join(sources))}."
        if sources
        else "It is not known yet."
    )
    releases = f"It fails on {version}." + "".join(
        f" Recorded range: `{record.affected}`." for record in records
    )
    paragraphs = [
        f"### [Bug]: {markdown_text(first.summary if first else result.reason)}",
        "#### Symptom",
        "\n".join(f"- {markdown_text(line)}" for line in words.explanations(result)),
        "#### Cause",
        *(causes or [traced]),
        "#### Releases",
        releases,
        "#### To reproduce",
        f"With no GPU (this run's device: {result.device}):",
        f"    {shlex.join(replay)}",
        markdown_text(seen),
        *([f"```python\n{script}```"] if script else []),
        *(["#### Fix", f"```diff\n{diff}```"] if diff else []),
    ]
    return "\n\n".join(paragraphs) + "\n"
