"""Which failure a finding is, for the search, the shrinker, the records and the reports."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .cases import BugRecord, Symptom
from .results import Condition, Finding, Result

_OPTIONS: frozenset[Condition] = frozenset(
    ("prompt-embeds", "several-completions", "several-prompts", "stop-string", "streamed")
)
# Conditions that select a code path. Others, such as a full cache, come and go with the sizes.
_TRIGGERS = _OPTIONS.union(
    ("abort-queued", "abort-running", "chunked-prefill", "late-arrival", "length-limit"),
    ("output-rows", "preemption", "prefix-hit", "repeated-token"),
)
_TOLD_BY_THEIR_LINE = ("exception", "padding-write", "stream-race", "leak")


@dataclass(frozen=True)
class Signature:
    """A failure, less the accidents of the run in which it was seen."""

    family: str
    place: tuple[str | None, ...]
    """Where in vLLM or in the file, for the families that this tells apart."""
    triggers: frozenset[str]
    bug: str | None
    """The name of its record."""
    is_left_by_an_abort: bool = False

    @classmethod
    def of(cls, finding: Finding, result: Result) -> "Signature":
        is_left = is_left_by_an_abort(finding, result)
        return replace(cls._of_the_damage(finding, result), is_left_by_an_abort=is_left)

    @classmethod
    def _of_the_damage(cls, finding: Finding, result: Result) -> "Signature":
        family: str = finding.cause or finding.kind
        if family in _TOLD_BY_THEIR_LINE:
            return cls(family, (finding.source, finding.error), frozenset(), finding.bug)
        if family == "missing-path":  # The request's own options say it all.
            return cls(family, (), _OPTIONS.intersection(finding.edges), finding.bug)
        triggers = _TRIGGERS.intersection(result.edges)
        if finding.is_misplaced and not finding.cause:
            return cls("misplaced", (), triggers, finding.bug)
        return cls(family, (finding.detail,), triggers, finding.bug)

    def is_alike(self, other: "Signature") -> bool:
        """Whether they are the same failure, as far as two workloads can show the same."""
        return replace(self, triggers=other.triggers) == other

    def explains(self, other: "Signature") -> bool:
        """A smallest failure explains those like it that meet all of its conditions."""
        if self.is_left_by_an_abort and not other.is_left_by_an_abort:
            return False
        if self.bug:
            return self.bug == other.bug
        is_same = (self.family, self.place, self.bug) == (other.family, other.place, other.bug)
        return is_same and self.triggers <= other.triggers

    def found_in(self, result: Result) -> Finding | None:
        """The finding with which another run shows this failure again."""
        for finding in root_findings(result):
            as_first_seen = finding.changed(bug=None) if finding.cured_by else finding
            if any(self.is_alike(Signature.of(each, result)) for each in (finding, as_first_seen)):
                return finding
        return None


def is_left_by_an_abort(finding: Finding, result: Result) -> bool:
    """Whether it is in the file of an aborted request, which no client waits for."""
    aborted = {request.request_index for request in result.requests if request.aborted}
    return finding.request in aborted and not finding.traits.outlives_an_abort


def follows_from(finding: Finding, earlier: Finding) -> bool:
    """Whether it is only another trace of the same damage to the same request."""
    if finding.request != earlier.request:
        return False
    if earlier.kind == "wrong-tokens":  # The wrong token's row is written, and written again.
        is_rewritten = finding.kind == "cache-damage" and finding.cause != "padding-write"
        return is_rewritten or finding.traits.is_of_drafts
    if earlier.kind == "wrong-logits":  # The target itself is wrong.
        return finding.traits.is_of_drafts
    if finding.kind == "unstable-drafts":
        return earlier.kind == "wrong-drafter-input"
    # A file that is short of its cached rows has the others out of place.
    lacks_its_start = earlier.kind == "missing-rows" and "prefix-hit" in earlier.edges
    return lacks_its_start and finding.is_misplaced and not finding.cause


def root_findings(result: Result) -> list[Finding]:
    by_request = defaultdict(list)
    for finding in result.findings:
        by_request[finding.request].append(finding)
    return [
        each
        for each in result.findings
        if not any(follows_from(each, root) for root in by_request[each.request])
    ]


def is_same_damage(first: Finding, second: Finding) -> bool:
    """For two runs of one workload: whether both hurt the same rows in the same way."""
    return (first.kind, first.request, first.rows) == (second.kind, second.request, second.rows)


def _has_symptom(finding: Finding, result: Result, symptom: Symptom) -> bool:
    equal = ("cause", "detail", "error", "function", "misread", "rows")
    return (
        all(getattr(symptom, key) in (None, getattr(finding, key)) for key in equal)
        and (not symptom.kind or finding.kind in symptom.kind)
        and (not symptom.models or result.model in symptom.models)
        and (not symptom.drafters or result.drafter in symptom.drafters)
        and (finding.source or "").startswith(symptom.source)
        and (finding.earlier_source or "").startswith(symptom.earlier_source)
        and set(symptom.conditions) <= set(finding.edges)
        and symptom.message in finding.message
    )


def shows(finding: Finding, result: Result, bug: BugRecord, release: str) -> bool:
    """Whether the finding is that bug: on one of its releases and models, with a symptom."""
    if not bug.affects(release) or (bug.architectures and result.model not in bug.architectures):
        return False
    return any(_has_symptom(finding, result, symptom) for symptom in bug.symptoms)


def _generality(bug: BugRecord) -> tuple[bool, bool]:
    """A cause that was seen says more than what a row happens to hold."""
    return not bug.architectures, not any(symptom.cause for symptom in bug.symptoms)


def with_bug_names(result: Result, records: Iterable[BugRecord], release: str) -> Result:
    """The result, each of whose findings names the record that fits it most closely."""
    closest_first = sorted(records, key=_generality)

    def named(finding: Finding) -> Finding:
        fitting = (bug.name for bug in closest_first if shows(finding, result, bug, release))
        return finding.changed(bug=next(fitting, None))

    return result.changed(findings=[*map(named, result.findings)])
