"""Says which recorded bug a finding is, and what avoids it."""

import shlex

from ..cases import BugRecord
from ..catalog import records
from ..catalog.fixes import diff_of
from ..identity import with_bug_names
from ..results import Result


def _advice(bug: BugRecord) -> str:
    ways = [f"serve with {shlex.join(bug.avoid)}"] if bug.avoid else []
    ways += [f"run `ehs-repro fix {bug.name} --python PATH --apply`"] if diff_of(bug) else []
    ways.append(f"use a release outside {bug.affected}" if "<" in bug.affected else "")
    avoidance = ", or ".join(filter(None, ways))
    advice = f"To avoid it, {avoidance}." if avoidance else "No flag, fix or release avoids it."
    return f"{bug.name}: {bug.summary}. {advice}"


def with_records(result: Result, release: str | None) -> Result:
    if not (release and result.findings):
        return result
    result = with_bug_names(result, records.all_bugs(), release)
    notes = [_advice(records.bug(each.bug)) for each in result.findings if each.bug]
    # A server does not tell its ranks.
    nameless = [each for each in result.findings if not each.bug]
    on_ranks = [each.changed(edges=[*each.edges, "tensor-ranks"]) for each in nameless]
    supposed = result.changed(findings=on_ranks)
    notes += [
        f"On several tensor ranks, this is {_advice(records.bug(each.bug))}"
        for each in with_bug_names(supposed, records.all_bugs(), release).findings
        if each.bug
    ]
    return result.changed(notes=[*dict.fromkeys(notes), *result.notes])
