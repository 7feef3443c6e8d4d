"""Decides whether two findings are the same failure, and which known vLLM bug a finding is.

A finding is one thing that was wrong in a run. A known bug is described by a record, a file in
cases/records/bugs. The random search, the workload minimizer, the code that decides verdicts
(`policy`) and the reports all use these rules.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .cases import BugRecord, Symptom
from .results import Condition, Finding, Result

_REQUEST_OPTIONS: frozenset[Condition] = frozenset(
    ("prompt-embeds", "several-completions", "several-prompts", "stop-string", "streamed")
)
# Conditions that select a code path. Others, such as a full cache, depend only on sizes.
_CODE_PATH_CONDITIONS = _REQUEST_OPTIONS.union(
    ("abort-queued", "abort-running", "chunked-prefill", "late-arrival", "length-limit"),
    ("adapter-reloaded", "lora", "mixed-prompt", "sampling-changed-output"),
    ("output-rows", "preemption", "prefix-hit", "repeated-token"),
)
_WRONG_AFTER_A_FALSE_HIT = (
    *("other-layer", "wrong-context", "wrong-values"),
    *("wrong-tokens", "wrong-token-ids", "wrong-logits"),
)
_IDENTIFIED_BY_SOURCE = ("exception", "padding-write", "stream-race", "leak")


@dataclass(frozen=True)
class Signature:
    """A key for recognising the same failure in different runs.

    It leaves out what varies from run to run, such as request numbers, rows and cache slots.
    """

    family: str
    """How the cache slot was damaged, such as "padding-write", if that is known.

    Otherwise it is the finding's kind, or "misplaced" for rows that hold data from elsewhere.
    """
    place: tuple[str | None, ...]
    """What separates failures within a family: the finding's `source` and `error`, or its `detail`.
    """
    conditions: frozenset[str]
    """The events of the run that send vLLM down a different code path, such as a preemption."""
    bug: str | None
    """The name of the known vLLM bug that the finding matches, if any."""
    is_left_by_an_abort: bool = False
    """Whether the finding affects only the file of an aborted request, which no client reads."""

    @classmethod
    def of(cls, finding: Finding, result: Result) -> "Signature":
        """Return the key by which `finding`, a fault in `result`, is recognised in other runs."""
        is_left = is_left_by_an_abort(finding, result)
        family: str = finding.cause or finding.kind
        if family in _IDENTIFIED_BY_SOURCE:
            return cls(family, (finding.source, finding.error), frozenset(), finding.bug, is_left)
        if family == "missing-path":  # Only the request's own options matter for this kind.
            return cls(family, (), _REQUEST_OPTIONS & set(finding.edges), finding.bug, is_left)
        conditions = _CODE_PATH_CONDITIONS.intersection(result.edges)
        if finding.is_misplaced and not finding.cause:
            return cls("misplaced", (), conditions, finding.bug, is_left)
        return cls(family, (finding.detail,), conditions, finding.bug, is_left)

    def is_alike(self, other: "Signature") -> bool:
        """Return True if the two signatures are equal in every field except `conditions`.

        That field holds the events of the run, such as a preemption.
        """
        return replace(self, conditions=other.conditions) == other

    def explains(self, other: "Signature") -> bool:
        """Return True if the failure `other` is a duplicate of this one, and need not be reported.

        If this failure is a known bug, `other` must be the same bug. Otherwise `other` must match
        no known bug, and be the same kind of fault (`family`) from the same origin (`place`). Its
        run must also have had every event, such as a preemption, that this failure's run had
        (`conditions`). Extra events are allowed, because this failure's requests are assumed to be
        minimized.

        If this failure affects only an aborted request's file and `other` does not, `other` is more
        serious and is never a duplicate.
        """
        if self.is_left_by_an_abort and not other.is_left_by_an_abort:
            return False
        if self.bug:
            return self.bug == other.bug
        is_same = (self.family, self.place, self.bug) == (other.family, other.place, other.bug)
        return is_same and self.conditions <= other.conditions

    def found_in(self, result: Result) -> Finding | None:
        """Return the finding of `result` that has this signature, or None if there is none.

        The events of the two runs (`conditions`), such as a preemption, need not match. Findings
        that are only a consequence of another are ignored.
        """
        for finding in root_findings(result):
            as_first_seen = finding.changed(bug=None) if finding.cured_by else finding
            if any(self.is_alike(Signature.of(each, result)) for each in (finding, as_first_seen)):
                return finding
        return None


def is_left_by_an_abort(finding: Finding, result: Result) -> bool:
    """Return True if the finding affects only an aborted request's file, which no client reads."""
    aborted = {request.request_index for request in result.requests if request.aborted}
    return finding.request in aborted and not finding.traits.matters_after_abort


def follows_from(finding: Finding, earlier: Finding) -> bool:
    """Return True if `finding` is only a consequence of `earlier` in the same request.

    For example, wrong draft tokens follow from wrong logits in the target model.
    """
    if finding.request != earlier.request:
        return False
    if earlier.kind == "false-prefix-hit":  # The request's own values follow from another's.
        is_wrong = finding.kind in _WRONG_AFTER_A_FALSE_HIT or finding.is_misplaced
        return (is_wrong and not finding.cause) or finding.traits.affects_drafts
    if earlier.kind == "wrong-tokens":  # The wrong token's cache row is written twice.
        is_rewritten = finding.kind == "cache-damage" and finding.cause != "padding-write"
        return is_rewritten or finding.traits.affects_drafts
    if earlier.kind == "wrong-logits":  # The target model is wrong, so its drafts are too.
        return finding.traits.affects_drafts
    if finding.kind == "unstable-drafts":
        return earlier.kind == "wrong-drafter-input"
    # If a file omits the rows of a prefix cache hit, all its other rows are shifted.
    omits_cached_rows = earlier.kind == "missing-rows" and "prefix-hit" in earlier.edges
    return omits_cached_rows and finding.is_misplaced and not finding.cause


def root_findings(result: Result) -> list[Finding]:
    """Return the result's findings, except those that are a consequence of another finding."""
    by_request = defaultdict(list)
    for finding in result.findings:
        by_request[finding.request].append(finding)
    return [
        each
        for each in result.findings
        if not any(follows_from(each, root) for root in by_request[each.request])
    ]


def is_same_damage(first: Finding, second: Finding) -> bool:
    """Return True if two faults are of one kind, and affect the same saved rows of one request.

    The faults come from two runs of the same requests.
    """
    return (first.kind, first.request, first.rows) == (second.kind, second.request, second.rows)


def _has_symptom(finding: Finding, result: Result, symptom: Symptom) -> bool:
    equal = ("cause", "detail", "error", "function", "misread", "rows")
    return (
        all(getattr(symptom, key) in (None, getattr(finding, key)) for key in equal)
        and (not symptom.kind or finding.kind in symptom.kind)
        and (not symptom.models or result.model in symptom.models)
        and (not symptom.drafters or result.drafter in symptom.drafters)
        and symptom.backend
        in (None, *result.backends, *(result.attention_backend or "").split(", "))
        and (finding.source or "").startswith(symptom.source)
        and (finding.earlier_source or "").startswith(symptom.earlier_source)
        and set(symptom.conditions) <= set(finding.edges)
        and symptom.message in finding.message
    )


def matches_bug(finding: Finding, result: Result, bug: BugRecord, release: str) -> bool:
    """Return True if the finding is an instance of this known bug.

    The bug must affect this vLLM release and the result's model, and the finding must match one of
    the patterns in `bug.symptoms`.
    """
    if not bug.affects(release) or (bug.architectures and result.model not in bug.architectures):
        return False
    return any(_has_symptom(finding, result, symptom) for symptom in bug.symptoms)


def _generality(bug: BugRecord) -> tuple[bool, bool]:
    """Return a sort key that puts the most specific known bugs first.

    A bug limited to some architectures is more specific than one that is not. A bug whose symptoms
    say how a cache slot was damaged, such as by a padding write, is more specific than one whose
    symptoms only describe a saved row's contents.
    """
    return not bug.architectures, not any(symptom.cause for symptom in bug.symptoms)


def with_bug_names(result: Result, records: Iterable[BugRecord], release: str) -> Result:
    """Return the result with each finding's `bug` set to the name of the known bug that it matches.

    If several of `records` match, the most specific is used. If none does, `bug` is None.
    """
    closest_first = sorted(records, key=_generality)

    def named(finding: Finding) -> Finding:
        fitting = (bug.name for bug in closest_first if matches_bug(finding, result, bug, release))
        return finding.changed(bug=next(fitting, None))

    return result.changed(findings=[*map(named, result.findings)])
