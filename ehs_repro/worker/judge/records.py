"""Data classes for checking a run: each request's history, its saved file, and the findings.

Only the judge package modifies these objects. They are unrelated to the bug records in
cases/records/.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ...cases import Request
from ...formats.events import Captured, Drafted
from ...results import CacheMap, Condition, DraftOracle, Finding, Kind, WriteCause

Lock = Literal["none", "missing", "held", "granted"]
"""The state of the .lock file next to a saved file.

"none": the vLLM release uses no lock files. "missing": the .lock file does not exist. "held": the
writer still has the lock. "granted": the reader got the lock.
"""


class ReadAttempt(NamedTuple):
    """One attempt to read a saved file: the state of its .lock file, and a hash of its bytes."""

    lock: Lock
    digest: str | None
    """A hash of the file's bytes, or None if the file could not be read."""


@dataclass(frozen=True)
class Saved:
    """One request's saved hidden states as the client read them, or why they were unreadable."""

    path: str | None
    tensors: dict[str, torch.Tensor] | None = None
    unreadable: str | None = None
    """The error message, if the saved data could not be loaded."""
    first: ReadAttempt | None = None
    """The read attempt at the earliest moment when a client with the path could read the file."""
    last: ReadAttempt | None = None
    """The read attempt after the workload finished."""
    is_external: bool = False
    """Whether a user's own connector saved the data, in a format of its choice."""
    was_path_reported: bool = True
    """Whether the response gave the path. If not, the file was found by searching the folder."""


@dataclass(frozen=True)
class Files:
    """The hidden states that one run's requests saved, by request name, and any stray files."""

    by_name: dict[str, Saved] = field(default_factory=dict)
    extra_files: list[str] = field(default_factory=list)
    """The names of the files that belong to no request."""
    holds_outputs: bool = True
    """Whether the vLLM under test can save the rows of generated tokens."""


@dataclass(frozen=True)
class Damage:
    """A faulty or missing write to one slot of the hidden-state cache."""

    slot: int
    cause: WriteCause
    step: int | None = None
    rows: int = 0
    """The number of extra rows that the write stored in the slot."""
    source: str | None = None
    padding_slot: int | None = None
    """The value that the slot mapping had for the padding rows."""
    rank: int | None = None
    is_dummy: bool = False


@dataclass(eq=False)
class RequestRecord:
    """The history of one request: its tokens, the steps that ran it, and its cache blocks.

    A request that asks for several completions has one record for each.
    """

    index: int
    spec: Request
    prompt: list[int]
    name: str = ""
    completion: int = 0
    adapter_load: int = 0
    """How many times the client had replaced an adapter's weights, when it loaded this one's."""
    stop_token: int | None = None
    rank: int = 0
    """The first rank of the engine that served the request. That rank saves the file."""
    output: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    drafting_steps: list[tuple[Drafted, list[range]]] = field(default_factory=list)
    """The drafter's steps for this request, each with the cache slots that the request held."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    aborted: bool = False
    first_step: int = -1
    """The first step that computed any of the request's tokens, or -1 if none did."""
    last_step: int = -1
    """The last step that computed any of the request's tokens, or -1 if none did."""
    computed: int = 0
    conditions: set[Condition] = field(default_factory=set)
    blocks: list[list[int]] = field(default_factory=list)
    damage: dict[int, Damage] = field(default_factory=dict)
    """For each token position, the first faulty write to its cache slot."""
    unwritten: dict[int, int] = field(default_factory=dict)
    """For each position that has a cache slot but has not been written, that slot."""
    slots_given: int = 0
    """The number of leading positions that have been given a cache slot."""
    cache: CacheMap | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class Holder:
    """A request that holds cache blocks during a step. The step computes positions [start, end)."""

    record: RequestRecord
    start: int
    end: int
    settled: int
    """Positions below this are final. Later ones may hold drafts, and may be written again."""
    is_new: bool
    """Whether the request was admitted in this step, for the first time or after a preemption."""


@dataclass
class Run:
    """The requests, conditions, findings and notes that the judge collects for one workload."""

    by_name: dict[str, RequestRecord] = field(default_factory=dict)
    step: int = 0
    conditions: set[Condition] = field(default_factory=set)
    settings: set[Condition] = field(default_factory=set)
    """The conditions that follow from the engine's configuration, and so apply to every request."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trace: list[str] = field(default_factory=list)
    cache: CacheMap | None = None
    captured: Captured | None = None
    has_data_ranks: bool = False
    drafter: str | None = None
    oracles: set[DraftOracle] = field(default_factory=set)
    """The drafter checks that had something to compare. `drafts.py` describes the checks."""

    @property
    def requests(self) -> list[RequestRecord]:
        return sorted(self.by_name.values(), key=lambda record: (record.index, record.completion))

    def find(self, engine_id: str) -> RequestRecord | None:
        """Return the request that vLLM calls `engine_id`, ignoring the id's random suffix."""
        return self.by_name.get(engine_id.partition("-")[0])

    def reach(self, condition: Condition, record: RequestRecord | None = None) -> None:
        """Add `condition` to those that occurred in the run and, if given, in the request `record`.

        A condition is a named situation, such as a preemption, that a case's `needs` list can
        require.
        """
        self.conditions.add(condition)
        if record:
            record.conditions.add(condition)

    def report(self, record: RequestRecord, kind: Kind, text: str, **more: Any) -> None:
        """Add a finding about a request. `text` is a lowercase clause without a final period."""
        who = f"request {record.index} (aborted)" if record.aborted else f"request {record.index}"
        self.findings.append(
            Finding(kind=kind, message=f"{who}: {text}.", request=record.index, **more)
        )

    def report_once(
        self, kind: Kind, message: str, record: RequestRecord | None = None, **more: Any
    ) -> None:
        """Add a finding, unless the request `record` already has one of this kind.

        Without `record`, the finding is about the whole run, and is likewise added only once. A
        broken invariant usually stays broken, so only its first occurrence is useful.
        """
        request = record.index if record else None
        if not any((f.kind, f.request) == (kind, request) for f in self.findings):
            self.findings.append(
                Finding(kind=kind, message=message, request=request, step=self.step, **more)
            )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
