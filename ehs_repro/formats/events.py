"""What was seen while a case ran. Drivers and observers write these, and the judge reads them.

A `batch` counts the scheduler's outputs that hold tokens. Each rank counts those that it
is given, so an event from any process can be put beside the schedule that caused it.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter

from ..base_model import ValidatedModel
from ..cases import Refusal
from ..results import Cause, Condition, Detail


class _Event(ValidatedModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    engine: int = 0
    """The data rank that it comes from."""
    rank: int = 0
    """Counted over all kinds of parallelism. A scheduler has that of its first worker."""


class CacheGroup(ValidatedModel):
    block_size: int
    is_recurrent: bool = False
    holds_states: bool = False
    """Whether the hidden-state cache is one of its layers."""


class SchedulerBuilt(_Event):
    event: Literal["scheduler-built"] = "scheduler-built"
    groups: list[CacheGroup]
    block_size: int
    num_blocks: int
    max_model_len: int
    lookahead: int = 0
    draft_tokens: int = 0
    graph_sizes: list[int] = []
    widest_window: int = 0
    """Of the layers whose attention slides or is chunked."""
    enforce_eager: bool = False
    pid: int = 0
    conditions: list[Condition] = []
    """Those that hold for all that this scheduler serves."""


class RunnerBuilt(_Event):
    event: Literal["runner-built"] = "runner-built"
    runner: str
    table_columns: list[int]
    """For each cache group, how many of the scheduler's blocks fit a row of the table."""
    has_graphs: bool = True
    attention_backends: list[str] = []
    cache_shape: tuple[int, int] | None = None
    """The hidden-state cache's blocks, and the slots in each."""
    pid: int = 0
    conditions: list[Condition] = []
    """Those that hold for all that this rank computes."""


class Span(ValidatedModel):
    """One request that holds blocks. This step computes its positions from start to end."""

    request: str
    start: int
    end: int
    tokens: int
    """How many of its tokens are known. An asynchronous scheduler runs ahead of them."""
    blocks: list[list[int]] | None = None
    """For each cache group, or None where they are as in the last schedule."""
    last_groups: list[list[int]] = []
    """For each cache group, the groups that last had the blocks that it is now admitted with."""
    inputs: list[Condition] = []
    """At its admission: what the scheduler has of it besides token ids."""


class Scheduled(_Event):
    event: Literal["scheduled"] = "scheduled"
    batch: int | None
    spans: list[Span]
    preempted: list[str] = []
    free_blocks: int = 1

    @property
    def rows(self) -> int:
        return sum(span.end - span.start for span in self.spans)


class Reached(_Event):
    """A condition that only an observer or a driver can tell."""

    event: Literal["reached"] = "reached"
    condition: Condition
    request: str = ""


class Replayed(_Event):
    event: Literal["replayed"] = "replayed"
    batch: int


class CacheWritten(_Event):
    event: Literal["cache-written"] = "cache-written"
    batch: int
    is_dummy: bool = False
    """Whether it follows that batch, on a rank that only keeps step with the others."""
    slots: list[int]
    """The slot mapping, before any patch has filtered it."""
    stored: dict[int, int]
    """By slot, how many rows went there. A write made by a kernel shows none."""
    sources: dict[int, str] = {}
    changed_slots: list[int] = []
    """The slots whose bytes are not as the last write left them."""
    left_blank: bool = False
    """Whether every slot that was aimed at is all zeros."""
    last_slot_sums: tuple[float, float] = (0.0, 0.0)


class StatesSeen(_Event):
    """What a recurrent layer was given."""

    event: Literal["states-seen"] = "states-seen"
    batch: int
    kind: str
    tokens: list[int] = []
    positions: list[int] = []
    consumed: list[int] = []
    """For each row, how many tokens its state has consumed."""
    groups: list[int] = []
    indices: list[int] = []
    block_indices: dict[str, list[int]] = {}


class Stepped(_Event):
    event: Literal["stepped"] = "stepped"


class Added(_Event):
    event: Literal["added"] = "added"
    request: str
    index: int
    completion: int = 0
    prompt: list[int]


class Aborted(_Event):
    event: Literal["aborted"] = "aborted"
    request: str


class Answered(_Event):
    event: Literal["answered"] = "answered"
    request: str
    tokens: list[int]
    """Those that are new since its last answer."""
    finished: bool = False
    logprobs: list[dict[int, float]] = []
    """For each of these tokens, those of the likeliest few."""


class PromptScored(_Event):
    event: Literal["prompt-scored"] = "prompt-scored"
    request: str
    logprobs: list[float]
    """Of each of its tokens after the first."""


class DraftInput(ValidatedModel):
    """One row that a drafter was given."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    token: int | None
    """None where it is given an embedding."""
    position: int
    state: list[float] = []
    slot: int | None = None


class Draft(ValidatedModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    token: int
    logits: list[float]
    read: list[float] = []
    """The state that its head read."""
    given: DraftInput | None = None


class Drafted(_Event):
    """One round of a real drafter for one request, whose positions from start to end it kept."""

    event: Literal["drafted"] = "drafted"
    batch: int
    request: str
    drafter: str
    start: int
    end: int
    accepted: int = 0
    rejected: int = 0
    """Both of the round before."""
    fed: list[list[float]] = []
    """The target's states for those positions, side by side."""
    context: list[DraftInput] = []
    """Their rows in the drafter's first pass, if it has one for each."""
    drafts: list[Draft] = []


class Captured(_Event):
    """Where the model took each state that it returned, in the order of the columns."""

    event: Literal["captured"] = "captured"
    sources: list[str]
    were_changed: list[bool]
    """Whether its values had changed by the time that the model returned."""


class Stalled(_Event):
    event: Literal["stalled"] = "stalled"
    steps: int


class RankStarted(_Event):
    event: Literal["rank-started"] = "rank-started"
    pid: int


class Raced(_Event):
    event: Literal["raced"] = "raced"
    message: str
    source: str
    earlier_source: str
    stream: int
    """The one that would have to be late."""
    detail: Detail


class RacesChecked(_Event):
    """The race checker has been given accesses during a batch."""

    event: Literal["races-checked"] = "races-checked"


class Deadlocked(_Event):
    event: Literal["deadlocked"] = "deadlocked"
    stacks: dict[str, list[str]]


Owner = Cause | Literal["storage"]
"""Whose an exception is. The storage's is the failure that a case asks for."""

_WHOSE = {
    "patch": "A fault in a patch",
    "harness": "A fault in the harness",
    "virtual-gpu": "A limit of the virtual GPU",
    "machine": "A limit of this machine",
}


class Raised(_Event):
    event: Literal["raised"] = "raised"
    owner: Owner
    error: str
    text: str
    source: str
    function: str = ""
    refusal: Refusal | None = None
    feature: str | None = None
    """What the target lacks, by its name in the record of skips."""
    keys: list[str] = []
    """The case's settings that vLLM refuses."""
    missing: str | None = None
    """The stand-in that the virtual GPU lacks, or the name that the harness did not find."""

    @property
    def message(self) -> str:
        return f"{self.error}: {self.text} (at {self.source})"

    @property
    def reason(self) -> str:
        """One line on why there is no verdict, for an error that is not vLLM's."""
        if self.owner in ("reference", "no-config"):
            return f"There is no reference: {self.text}."
        if self.owner not in _WHOSE or self.error == "PatchError":
            return self.text
        if self.missing and self.owner == "virtual-gpu":
            return f"{_WHOSE[self.owner]}: it has no stand-in for {self.missing} (at {self.source})"
        if self.missing and self.error in ("ImportError", "ModuleNotFoundError"):
            return f"{_WHOSE[self.owner]}: this vLLM has no {self.missing} (at {self.source})"
        return f"{_WHOSE[self.owner]}: {self.message}"


class Logged(_Event):
    """What another process logged. It counts only once the driver has seen a failure too."""

    event: Literal["logged"] = "logged"
    raised: Raised
    is_refusal: bool


Event = Annotated[
    SchedulerBuilt
    | RunnerBuilt
    | Scheduled
    | Reached
    | Replayed
    | CacheWritten
    | StatesSeen
    | Stepped
    | Added
    | Aborted
    | Answered
    | PromptScored
    | Drafted
    | Captured
    | Stalled
    | RankStarted
    | Raced
    | RacesChecked
    | Deadlocked
    | Logged
    | Raised,
    Field(discriminator="event"),
]
# A cache of the requests' names would look like a leak in a soak.
EVENT: TypeAdapter[Event] = TypeAdapter(Event, config=ConfigDict(cache_strings="keys"))

_Kind = TypeVar("_Kind")


def last(kind: type[_Kind], events: Sequence[Event]) -> _Kind | None:
    return next((event for event in reversed(events) if isinstance(event, kind)), None)
