"""Matches `canary`'s findings to known vLLM bugs, and adds advice on avoiding those bugs."""

import shlex

from ..cases import BugRecord
from ..catalog import records
from ..catalog.fixes import diff_of
from ..identity import with_bug_names
from ..results import Result


def _advice(bug: BugRecord) -> str:
    """Return the bug's name and summary, and a sentence on how to avoid the bug."""
    ways = [f"serve with {shlex.join(bug.avoid)}"] if bug.avoid else []
    ways += [f"run `ehs-repro fix {bug.name} --python PATH --apply`"] if diff_of(bug) else []
    ways.append(f"use a vLLM release outside {bug.affected}" if "<" in bug.affected else "")
    avoidance = ", or ".join(filter(None, ways))
    advice = (
        f"To avoid it, {avoidance}." if avoidance else "No known flag, fix or release avoids it."
    )
    return f"{bug.name}: {bug.summary}. {advice}"


def with_bug_advice(result: Result, release: str | None) -> Result:
    """Return the result with each finding labelled with the known vLLM bug that it matches, if any.

    Only bugs of the server's vLLM `release` are considered. For each match, a note says which
    flags, fix or release avoid the bug.
    """
    if not (release and result.findings):
        return result
    result = with_bug_names(result, records.all_bugs(), release)
    notes = [_advice(records.bug(each.bug)) for each in result.findings if each.bug]
    # The server's API does not reveal its tensor-parallel size. Match the remaining findings again
    # as if it used tensor parallelism, and report those matches only as conditional notes.
    unmatched = [each for each in result.findings if not each.bug]
    with_tensor_parallelism = [
        each.changed(edges=[*each.edges, "tensor-ranks"]) for each in unmatched
    ]
    hypothetical = result.changed(findings=with_tensor_parallelism)
    notes += [
        f"If the server uses tensor parallelism, this is the bug {_advice(records.bug(each.bug))}"
        for each in with_bug_names(hypothetical, records.all_bugs(), release).findings
        if each.bug
    ]
    return result.changed(notes=[*dict.fromkeys(notes), *result.notes])
