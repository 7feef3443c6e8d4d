"""When two failures are one bug, and which shipped case a bug matches."""

from dataclasses import dataclass
from pathlib import Path

from ...cases import Case
from ...catalog import records
from ...catalog.architectures import read_config
from ...catalog.loading import CaseFile
from ...formats.search_results import Bug
from ...results import Condition, Finding, Result
from ..expectations import follows_from, is_misplaced

_OPTIONS: tuple[Condition, ...] = (
    "prompt-embeds",
    "several-completions",
    "several-prompts",
    "stop-string",
    "streamed",
)
# Conditions that select a code path. Others, such as a full cache, come and go with the sizes.
_TRIGGERS: frozenset[Condition] = frozenset(
    (
        "abort-queued",
        "abort-running",
        "chunked-prefill",
        "late-arrival",
        "length-limit",
        "output-rows",
        "preemption",
        "prefix-hit",
        "repeated-token",
        *_OPTIONS,
    )
)
_OF_A_LINE = ("exception", "padding-write", "stream-race")  # It says more than the conditions.
_OF_AN_OPTION = ("missing-path", "missing-embeddings")


@dataclass(frozen=True)
class Signature:
    family: str
    triggers: frozenset[Condition]
    source: str | None = None

    @classmethod
    def of(cls, finding: Finding, result: Result) -> "Signature":
        family: str = finding.cause or finding.kind
        if family in _OF_A_LINE:
            return cls(family, frozenset(), finding.source)
        if family == "missing-rows" and "prompt-embeds" in finding.edges:
            family = "missing-embeddings"
        if family in _OF_AN_OPTION:  # The request's own options say it all.
            return cls(family, frozenset(_OPTIONS).intersection(finding.edges))
        if is_misplaced(finding) and not finding.cause:
            family = "misplaced"
        return cls(family, _TRIGGERS.intersection(result.edges))

    def explains(self, other: "Signature") -> bool:
        """A smallest failure explains those of its family that meet all of its conditions."""
        is_alike = (self.family, self.source) == (other.family, other.source)
        return is_alike and self.triggers <= other.triggers


def root_findings(result: Result) -> list[Finding]:
    findings = result.findings
    return [each for each in findings if not any(follows_from(each, root) for root in findings)]


def same_kind(finding: Finding, result: Result) -> Finding | None:
    kind = (finding.kind, finding.cause, finding.source)
    return next((f for f in root_findings(result) if (f.kind, f.cause, f.source) == kind), None)


def signature_of(bug: Bug) -> Signature:
    return Signature.of(bug.finding, bug.result)


def _architecture_of(case: Case) -> str:
    return read_config(Path(case.model))["architectures"][0] if "/" in case.model else case.model


def _is_like(bug: Bug, case: Case, name: str) -> bool:
    """Whether a case can stand for the bug, going by what it runs."""
    if architectures := records.bug(name).architectures:
        return _architecture_of(bug.case) in architectures
    if case.has_architecture or case.model == "hybrid":
        return case.model == _architecture_of(bug.case)
    signature, needs = signature_of(bug), _TRIGGERS.intersection(case.needs)
    if signature.family in _OF_AN_OPTION:
        return bool(needs) and needs <= signature.triggers
    if signature.source:
        return needs <= {*bug.result.edges}
    # Any request that decodes for long enough repeats a token.
    return needs in (signature.triggers, signature.triggers - {"repeated-token"})


def matching_case(bug: Bug, shipped: list[CaseFile], release: str) -> tuple[str | None, str | None]:
    """The case and the record of its first bug. Asked only once the search is over."""
    matches = []
    for file in shipped:
        case, first = file.case, file.case.upstream
        if not (first and first.name and case.extracts) or case.expect_refusal:
            continue
        symptoms = records.bug(first.name).symptoms
        if _is_like(bug, case, first.name) and any(s.matches(bug.finding) for s in symptoms):
            # A cause that was seen says more than what the row happens to hold.
            lacks_cause = bool(bug.finding.cause) and not any(each.cause for each in symptoms)
            rank = (not first.affects(release), lacks_cause, len(case.needs))
            matches.append((rank, file.name, first.name))
    return min(matches)[1:] if matches else (None, None)
