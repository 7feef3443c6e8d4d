"""When two failures are one bug, and which shipped case a bug matches."""

from dataclasses import dataclass

from ...catalog.loading import CaseFile
from ...results import Edge, Finding, Result
from ...searches import Bug
from ..expectations import follows_from

# Conditions that select a code path. Others, such as a full cache, come and go with the sizes.
_TRIGGERS: frozenset[Edge] = frozenset(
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
    )
)
# Which of these a row from elsewhere is, is an accident of what was nearby.
_MISPLACED = ("other-request", "shifted", "leftover", "padding")


@dataclass(frozen=True)
class Signature:
    family: str
    triggers: frozenset[Edge]
    source: str | None = None

    @classmethod
    def of(cls, finding: Finding, result: Result) -> "Signature":
        family: str = finding.cause or finding.kind
        if family in ("exception", "padding-write"):  # The line says more than the conditions.
            return cls(family, frozenset(), finding.source)
        if family in _MISPLACED or (family == "wrong-values" and "computed as" in finding.message):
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


def matching_case(bug: Bug, shipped: list[CaseFile]) -> str | None:
    """Asked only once the search is over. A case stands for the first bug that it names."""
    signature = signature_of(bug)
    matches = []
    for file in shipped:
        case, first = file.case, file.case.upstream
        if not (first and first.affected and case.extracts):
            continue
        needs = _TRIGGERS.intersection(case.needs)
        same_path = (
            needs <= {*bug.result.edges} if signature.source else needs == signature.triggers
        )
        symptoms = [
            known.symptom.model_copy(update={"rows": None})
            for known in (first, *first.also)
            if known.name == first.name
        ]
        if same_path and not case.expect_refusal and any(s.matches(bug.finding) for s in symptoms):
            matches.append(file)
    return min(matches, key=lambda file: len(file.case.needs)).name if matches else None
