"""When two failures are one bug, and which shipped case a bug matches."""

from dataclasses import dataclass

from ...catalog.loading import CaseFile
from ...results import Edge, Finding, Result
from ...searches import Bug

# Edges that select a code path. The others, such as a full cache, come and go with the sizes.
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


@dataclass(frozen=True)
class Signature:
    family: str
    triggers: frozenset[Edge]

    @classmethod
    def of(cls, finding: Finding, result: Result) -> "Signature":
        if finding.kind == "exception" or finding.cause == "padding-write":
            # The line says more than the edges do.
            return cls(f"{finding.cause or finding.kind} at {finding.source}", frozenset())
        # What a wrong row holds is an accident of what was nearby, so those are one family.
        family = "rows" if finding.rows and finding.kind != "cache-damage" else finding.kind
        return cls(family, _TRIGGERS.intersection(result.edges))

    def explains(self, other: "Signature") -> bool:
        """A smallest failure explains those of its family that reach every edge that it needs."""
        side_effect = other.family == "cache-damage" and self.family in ("rows", "wrong-tokens")
        return (self.family == other.family or side_effect) and self.triggers <= other.triggers


def same_kind(finding: Finding, result: Result) -> Finding | None:
    kind = (finding.kind, finding.cause, finding.source)
    return next((f for f in result.findings if (f.kind, f.cause, f.source) == kind), None)


def signature_of(bug: Bug) -> Signature:
    return Signature.of(bug.finding, bug.result)


def matching_case(bug: Bug, shipped: list[CaseFile]) -> str | None:
    """Asked only once the search is over."""
    for file in shipped:
        upstream = file.case.upstream
        if not (upstream and upstream.affected and file.case.extracts):
            continue
        symptom = upstream.symptom.model_copy(update={"rows": None})
        needs = _TRIGGERS.intersection(file.case.needs)
        same_path = needs == signature_of(bug).triggers or " at " in signature_of(bug).family
        if (
            same_path
            and file.case.model != "llama"
            and any(map(symptom.matches, bug.result.findings))
        ):
            return file.name
    return None
