"""The judge's own notes while it goes through the events. Nothing outside it changes them."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ...cases import Request
from ...formats.events import Captured, Drafted
from ...results import CacheMap, Condition, DraftOracle, Finding, Kind, WriteCause

Lock = Literal["none", "missing", "held", "granted"]


class Look(NamedTuple):
    """One try at reading a file."""

    lock: Lock
    digest: str | None
    """Of its bytes, if it could be read."""


@dataclass(frozen=True)
class Saved:
    """What a client found for one request."""

    path: str | None
    tensors: dict[str, torch.Tensor] | None = None
    unreadable: str | None = None
    first: Look | None = None
    """At the first moment when a client that had been given the path could have read it."""
    last: Look | None = None
    is_outside: bool = False
    was_told: bool = True


@dataclass(frozen=True)
class Files:
    by_name: dict[str, Saved] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)
    """The names of those that belong to no request."""
    holds_outputs: bool = True
    """Whether the target can save the rows of generated tokens."""


@dataclass(frozen=True)
class Damage:
    slot: int
    cause: WriteCause
    step: int | None = None
    rows: int = 0
    source: str | None = None
    padding_slot: int | None = None
    """The slot that the slot mapping gave the padding rows."""
    rank: int | None = None
    is_dummy: bool = False


@dataclass(eq=False)
class RequestRecord:
    index: int
    spec: Request
    prompt: list[int]
    name: str = ""
    completion: int = 0
    rank: int = 0
    """The first of the engine that served it, which is the one that saves."""
    output: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    rounds: list[tuple[Drafted, list[range]]] = field(default_factory=list)
    """Those of a real drafter, each with the slots that the request then held."""
    finished: bool = False
    aborted: bool = False
    first_step: int = -1
    last_step: int = -1
    """The first and last steps that computed any of it."""
    computed: int = 0
    conditions: set[Condition] = field(default_factory=set)
    blocks: list[list[int]] = field(default_factory=list)
    damage: dict[int, Damage] = field(default_factory=dict)
    """By position, the first thing that went wrong with its slot."""
    unwritten: dict[int, int] = field(default_factory=dict)
    """By position, the slots that it was given and that no row has reached."""
    slots_given: int = 0
    cache: CacheMap | None = None


@dataclass(frozen=True)
class Holder:
    """One request that holds blocks. This step computes its positions from start to end."""

    record: RequestRecord
    start: int
    end: int
    settled: int
    """Positions below this are final. Later ones may hold drafts, to be written again."""
    is_new: bool
    """Whether its blocks were given in this step, at admission or after a preemption."""


@dataclass
class Run:
    by_name: dict[str, RequestRecord] = field(default_factory=dict)
    step: int = 0
    conditions: set[Condition] = field(default_factory=set)
    settings: set[Condition] = field(default_factory=set)
    """The conditions of the engine, which every request meets."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trace: list[str] = field(default_factory=list)
    cache: CacheMap | None = None
    captured: Captured | None = None
    has_data_ranks: bool = False
    drafter: str | None = None
    oracles: set[DraftOracle] = field(default_factory=set)
    """Those that had something to compare."""

    @property
    def requests(self) -> list[RequestRecord]:
        return sorted(self.by_name.values(), key=lambda record: (record.index, record.completion))

    def find(self, engine_id: str) -> RequestRecord | None:
        """vLLM appends a random suffix to the name that it was given."""
        return self.by_name.get(engine_id.partition("-")[0])

    def reach(self, condition: Condition, record: RequestRecord | None = None) -> None:
        self.conditions.add(condition)
        if record:
            record.conditions.add(condition)

    def report(self, record: RequestRecord, kind: Kind, text: str, **more: Any) -> None:
        who = f"request {record.index} (aborted)" if record.aborted else f"request {record.index}"
        self.findings.append(
            Finding(kind=kind, message=f"{who}: {text}.", request=record.index, **more)
        )

    def report_once(
        self, kind: Kind, message: str, record: RequestRecord | None = None, **more: Any
    ) -> None:
        """A broken invariant usually stays broken; only its first sighting is news."""
        request = record.index if record else None
        if not any((f.kind, f.request) == (kind, request) for f in self.findings):
            self.findings.append(
                Finding(kind=kind, message=message, request=request, step=self.step, **more)
            )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
