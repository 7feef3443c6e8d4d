"""What `hunt`, `check` and `bisect` found, as the reports take it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from .cases import Case
from .results import Finding, Result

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
    avoid: list[str] | None = None
    """From `check`: the flags with which it was run again, and did not happen."""
