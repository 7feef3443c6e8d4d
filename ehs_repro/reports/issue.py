"""Formats a failure, or the outcome of a bisection, as Markdown for vLLM's issue tracker.

The readers are vLLM maintainers who do not know ehs-repro, so the text explains its own terms.
"""

import shlex

from packaging.version import Version

from ..cases import BugRecord
from ..formats.search_results import Boundary
from ..results import Result
from . import words
from .documents import markdown_table, markdown_text


def _reproduction_intro(result: Result) -> str:
    """Return the paragraph that introduces the ehs-repro command and names the device used."""
    device = (
        "This run used a real GPU."
        if result.device == "cuda"
        else "This run used its virtual GPU, which emulates CUDA on the CPU, so the command needs "
        "no GPU. The run was not repeated on a real GPU."
    )
    return (
        "This command reproduces the failure with ehs-repro, a test harness for vLLM's "
        f"hidden-state extraction. {device}"
    )


def bisect_report(
    boundary: Boundary[Version], results: dict[Version, Result], replay: list[str]
) -> str:
    """Return a Markdown report on the vLLM release at which a case started or stopped failing.

    `boundary` holds the releases on either side of the change. `replay` is the command that runs
    the case, without --vllm.
    """
    before, after = boundary.last_same, boundary.first_different
    broke = results[after].failed
    failing = after if broke else before
    result = results[failing]
    change = "starts to fail" if broke else "is fixed"
    paragraphs = [
        f"### {markdown_text(result.case)} {change} in vLLM {after}",
        f"The failure on vLLM {failing}: {markdown_text(result.reason)}",
        markdown_table(
            ("vLLM", "verdict"), [(str(r), results[r].verdict) for r in sorted(results)]
        ).rstrip(),
        f"Changes between the two releases: https://github.com/vllm-project/vllm/compare/v{before}...v{after}",
        _reproduction_intro(result),
        f"    {shlex.join([*replay, '--vllm', str(failing)])}",
    ]
    if boundary.untestable:
        skipped = ", ".join(map(str, boundary.untestable))
        paragraphs.insert(
            3,
            f"The test could not run on vLLM {skipped}, so the behaviour may already have changed "
            "there.",
        )
    return "\n" + "\n\n".join(paragraphs) + "\n"


def bug_report(
    result: Result,
    version: str,
    records: list[BugRecord],
    replay: list[str],
    script: str,
    script_summary: str,
    diff: str,
) -> str:
    """Return the bug report for a failed result.

    `records` are the known bugs that its findings match, and `replay` is the command that repeats
    the run. `script_summary` says what happened when the standalone script ran, or why there is no
    script. `script` and `diff` are empty if there is none.
    """
    first = next(iter(records), None)
    explanations = [
        markdown_text(record.cause)
        + (f" This was reported in {record.report}." if record.report else "")
        + "".join(f" {url} {markdown_text(how)}." for url, how in record.related.items())
        for record in records
    ]
    sources = sorted({finding.source for finding in result.findings if finding.source})
    traced = (
        "The root cause is not known. The failure was traced to "
        f"{markdown_text(', '.join(sources))}."
        if sources
        else "The root cause is not known."
    )
    releases = f"This run failed on vLLM {version}." + "".join(
        f" The bug `{record.name}` is known to affect vLLM `{record.affected}`."
        for record in records
    )
    paragraphs = [
        f"### [Bug]: {markdown_text(first.summary if first else result.reason)}",
        "#### Symptom",
        "\n".join(f"- {markdown_text(line)}" for line in words.explanations(result)),
        *(["A name in square brackets is ehs-repro's name for the bug."] if records else []),
        "#### Cause",
        *(explanations or [traced]),
        "#### Releases",
        releases,
        "#### To reproduce",
        _reproduction_intro(result),
        f"    {shlex.join(replay)}",
        markdown_text(script_summary),
        *([f"```python\n{script}```"] if script else []),
        *(["#### Fix", f"```diff\n{diff}```"] if diff else []),
    ]
    return "\n\n".join(paragraphs) + "\n"
