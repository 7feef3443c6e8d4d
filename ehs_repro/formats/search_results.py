"""What `hunt`, `check` and `bisect` found, as the reports take it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ..cases import Case, Effect
from ..identity import Signature, is_left_by_an_abort
from ..policy import Tried, judged
from ..results import Answer, Finding, Result, Verdict

Item = TypeVar("Item")


@dataclass(frozen=True)
class Boundary(Generic[Item]):
    last_same: Item
    first_different: Item
    untestable: list[Item]
    """Those between the two, any of which may be where the change really is."""


@dataclass(frozen=True)
class Failure:
    """One finding of a search, with a case that shows it."""

    case: Case
    finding: Finding
    result: Result
    confirmed: bool
    """Whether a fresh child, given only the case, failed in the same way."""
    found_after: float
    unjudged_replay: Result | None = None
    """What that child gave, if it gave no verdict."""

    @property
    def signature(self) -> Signature:
        return Signature.of(self.finding, self.result)

    @property
    def effect(self) -> Effect:
        effect = self.finding.traits.effect
        if self.case.drafts and self.finding.other_order == "harmless":
            return "spoils-drafts"
        is_orphan = effect == "corrupts-data" and is_left_by_an_abort(self.finding, self.result)
        return "leaves-debris" if is_orphan else effect


@dataclass
class Tally:
    engines: int = 0
    workloads: int = 0
    passed: int = 0
    failed: int = 0
    seconds: float = 0.0
    conditions: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)
    others: list[Tried] = field(default_factory=list)
    """Each engine or workload that neither passed nor failed."""

    def reasons(self, verdict: Verdict) -> Counter[str]:
        results = (result for result in map(judged, self.others) if result.verdict == verdict)
        return Counter(result.reason for result in results)


@dataclass(frozen=True)
class Reported:
    failure: Failure
    path: Path
    replay: str
    matches: str | None
    """The shipped case of its recorded bug."""
    is_ignored: bool = False
    is_warning: bool = False
    avoid: list[str] | None = None
    """From `check`: the flags with which it was run again, and did not happen."""
    fix: str | None = None
    """From `check`: the patch with which it was run again, and did not happen."""


@dataclass(frozen=True)
class Advice:
    serve: str
    fix: str | None
    """Both are commands."""
    is_confirmed: bool
    """Whether a run with both found nothing."""
    remaining: list[str]


@dataclass
class Checked:
    """The keys that `check` adds to the JSON of a search."""

    answer: Answer = "not-tested"
    why: str = ""
    changes: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    ignored_by_vllm: list[str] = field(default_factory=list)
    parallelism: dict[str, object] = field(default_factory=dict)
    deployed: bool = False
    """Whether a workload went through `vllm serve`."""
    architecture: str | None = None
    model_not_tested: str | None = None
    card: str | None = None
    attention_backend: str | None = None
    reference: str | None = None
    quantization: str | None = None
    oracles: dict[str, str] = field(default_factory=dict)
    advice: Advice | None = None
