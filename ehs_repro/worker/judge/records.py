"""What was asked and what was seen while one workload ran."""

from dataclasses import dataclass, field
from typing import Any

from ...cases import Request
from ...results import CacheMap, Cause, Edge, Finding


@dataclass(frozen=True)
class Damage:
    slot: int
    cause: Cause
    step: int | None = None
    rows: int = 0
    source: str | None = None
    padding_slot: int | None = None
    """The slot that the slot mapping gave the padding rows."""


@dataclass(eq=False)
class RequestRecord:
    """One request."""

    index: int
    name: str
    spec: Request
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    finished: bool = False
    aborted: bool = False
    first_step: int = -1
    last_step: int = -1
    """The first and last steps that computed any of it."""
    transfer_params: dict[str, Any] | None = None
    edges: set[Edge] = field(default_factory=set)
    damage: dict[int, Damage] = field(default_factory=dict)
    """By position, the first thing that went wrong with its slot."""
    unwritten: dict[int, int] = field(default_factory=dict)
    """By position, the slots that it was given and that no row has reached."""
    slots_given: int = 0
    cache: CacheMap | None = None


@dataclass
class Run:
    requests: list[RequestRecord]
    step: int = 0
    edges: set[Edge] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cache: CacheMap | None = None

    def __post_init__(self) -> None:
        self._by_name = {played.name: played for played in self.requests}

    def find(self, engine_id: str) -> RequestRecord | None:
        """vLLM appends a random suffix to the name that it was given."""
        return self._by_name.get(engine_id.partition("-")[0])

    def reach(self, edge: Edge, played: RequestRecord | None = None) -> None:
        self.edges.add(edge)
        if played:
            played.edges.add(edge)

    def report_once(self, finding: Finding) -> None:
        """A broken invariant usually stays broken; only its first sighting is news."""
        if not any((f.kind, f.request) == (finding.kind, finding.request) for f in self.findings):
            self.findings.append(finding)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
