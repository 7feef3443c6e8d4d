"""What `hunt`, `check` and `bisect` found, as the reports take it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ..cases import Case, Effect
from ..results import Finding, Result

Item = TypeVar("Item")


@dataclass(frozen=True)
class Boundary(Generic[Item]):
    last_same: Item
    first_different: Item
    untestable: list[Item]
    """Those between the two, any of which may be where the change really is."""


@dataclass(frozen=True)
class Bug:
    case: Case
    finding: Finding
    result: Result
    confirmed: bool
    """Whether a fresh child, given only the case, failed in the same way."""
    found_after: float

    @property
    def effect(self) -> Effect:
        if self.finding.kind in ("exception", "crash", "hang"):
            return "kills-engine"
        aborted = {request.request_index for request in self.result.requests if request.aborted}
        is_debris = self.finding.kind in ("stray-file", "missing-path")
        return "leaves-debris" if is_debris or self.finding.request in aborted else "corrupts-data"


@dataclass
class Tally:
    engines: int = 0
    workloads: int = 0
    failures: int = 0
    seconds: float = 0.0
    edges: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    bugs: list[Bug] = field(default_factory=list)


@dataclass(frozen=True)
class Reported:
    bug: Bug
    path: Path
    replay: str
    matches: str | None
    record: str | None = None
    """The name of the recorded bug that it is."""
    is_ignored: bool = False
    avoid: list[str] | None = None
    """From `check`: the flags with which it was run again, and did not happen."""


@dataclass(frozen=True)
class Checked:
    changes: list[str]
    not_exercised: list[str]
    without_effect: list[str]
    parallelism: dict[str, object]
    architecture: str | None
    model_not_tested: str | None
