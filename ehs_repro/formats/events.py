"""The events that are recorded while a case runs.

Events are emitted by the code that sends the requests (`worker.run.drivers`) and by the hooks that
watch vLLM (`worker.observers`). `worker.judge` reads them to decide whether the case passed.

An event's `batch` field numbers the scheduler outputs that contain tokens. Each rank counts the
outputs that it receives, so an event from any process can be matched with the scheduler output that
caused it.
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
    """The data-parallel rank that emitted the event."""
    rank: int = 0
    """The global rank across all kinds of parallelism. A scheduler uses its first worker's rank."""


class CacheGroup(ValidatedModel):
    """One of vLLM's KV-cache groups."""

    block_size: int
    is_recurrent: bool = False
    holds_states: bool = False
    """Whether the group contains the layer that caches the extracted hidden states."""
    has_slot_per_token: bool = True
    """False for a group that keeps a fixed amount for each request, such as a circular buffer."""
    window: int = 0
    """How many tokens before a step's first one the group must keep, or 0 for all of them."""


class SchedulerLimits(ValidatedModel):
    """The settings that limit a batch, under their names in vLLM's `SchedulerConfig`."""

    max_num_seqs: int
    max_num_scheduled_tokens: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    enable_chunked_prefill: bool
    drafting_slots: int
    """The number of input tokens that the drafter adds for each request."""
    prefix_replay_tokens: int = 0
    """How many tokens at the end of a prefix cache hit the model computes again."""


class SchedulerBuilt(_Event):
    """A vLLM scheduler was created with these settings."""

    event: Literal["scheduler-built"] = "scheduler-built"
    groups: list[CacheGroup]
    block_size: int
    num_blocks: int
    max_model_len: int
    lookahead: int = 0
    """The number of extra slots that the scheduler allocates after a request's last token."""
    prefill_lookahead: int = 1
    """How many tokens past a position the drafter reads, if it reads the next token at all."""
    draft_tokens: int = 0
    graph_sizes: list[int] = []
    """The batch sizes, in tokens, for which vLLM captures CUDA graphs."""
    widest_window: int = 0
    """The largest sliding window or attention chunk of any layer, or 0 if no layer has one."""
    limits: SchedulerLimits | None = None
    """This is set only if the case checks invariants."""
    enforce_eager: bool = False
    has_prefix_cache: bool = False
    pid: int = 0
    conditions: list[Condition] = []
    """The situations, as named in a case's `needs`, that hold for all this scheduler's requests."""


class RunnerBuilt(_Event):
    """The model runner of one rank is ready, with these settings."""

    event: Literal["runner-built"] = "runner-built"
    runner: str
    table_columns: list[int]
    """For each cache group, the number of scheduler blocks that fit in a block-table row."""
    has_graphs: bool = True
    attention_backends: list[str] = []
    cache_shape: tuple[int, int] | None = None
    """The hidden-state cache's (number of blocks, slots per block), if the rank has that cache."""
    pid: int = 0
    conditions: list[Condition] = []
    """The situations, as named in a case's `needs`, that hold for all requests on this rank."""


class CodePathsTaken(_Event):
    """The optimized code paths that one rank has taken so far. `Result` describes the fields."""

    event: Literal["code-paths-taken"] = "code-paths-taken"
    compiler_passes: list[str]
    backends: list[str]
    not_exercised: list[str]


class Span(ValidatedModel):
    """The state of one request that holds cache blocks, in one scheduler output.

    The step computes the request's positions from `start` up to, but not including, `end`. The two
    are equal if the request was not scheduled in this step.
    """

    request: str
    start: int
    end: int
    tokens: int
    """How many of the request's tokens are known. With async scheduling, `end` can be higher."""
    drafts: int | None = None
    """The length of the request's list of scheduled draft tokens, if it has one."""
    blocks: list[list[int]] | None = None
    """The block ids in each cache group, or None if they have not changed since the last step."""
    last_groups: list[list[int]] = []
    """For each KV-cache group, the groups that previously owned the request's new blocks.

    This is set only in the step that admits the request. It shows when a block is reused by a
    different kind of layer.
    """
    inputs: list[Condition] = []
    """The request's inputs other than token ids, such as "image" or "lora"."""


class Scheduled(_Event):
    """The scheduler produced an output. `batch` is None if the output contains no tokens."""

    event: Literal["scheduled"] = "scheduled"
    batch: int | None
    spans: list[Span]
    preempted: list[str] = []
    preempted_with_images: list[str] = []
    """The preempted requests that still hold entries of the encoder cache."""
    wrongly_hashed: list[str] = []
    """The requests whose block hashes change if computed again. Set only to check invariants."""
    free_blocks: int = 1

    @property
    def rows(self) -> int:
        """The number of tokens that the step computes, without padding."""
        return sum(span.end - span.start for span in self.spans)


class Reached(_Event):
    """The run exercised a situation that a case can require, by listing it under `needs`.

    `condition` is the situation's name. This event is emitted only for situations that cannot be
    derived from the other events.
    """

    event: Literal["reached"] = "reached"
    condition: Condition
    request: str = ""


class Replayed(_Event):
    """A CUDA graph was replayed during this batch."""

    event: Literal["replayed"] = "replayed"
    batch: int


class CacheWritten(_Event):
    """vLLM finished writing one batch's hidden states into the cache that holds them for saving."""

    event: Literal["cache-written"] = "cache-written"
    batch: int
    is_dummy: bool = False
    """Whether the write came from a dummy batch that ran after `batch`.

    An idle data-parallel rank runs dummy batches to stay in step with the other ranks.
    """
    slots: list[int]
    """The slot mapping that vLLM passed to the write, before any patch filtered it."""
    stored: dict[int, int]
    """For each slot, how many rows were written to it. Writes inside a kernel are not counted."""
    sources: dict[int, str] = {}
    """For each slot in `stored`, the `file:line` of the code that wrote to it."""
    changed_slots: list[int] = []
    """The slots whose bytes have changed since the end of the previous write.

    Only the cache blocks that this write or a recent one addressed are examined.
    """
    left_blank: bool = False
    """Whether nothing was seen to be written, and every slot in `slots` is still all zeros."""
    last_slot_sums: tuple[float, float] = (0.0, 0.0)
    """The sum of the values in the cache's last slot, before and after the write.

    Measured only with --trace.
    """


class MetadataBuilt(_Event):
    """The model runner described a batch to the attention backends of one KV-cache group.

    The fields without a description are those of vLLM's `CommonAttentionMetadata`.
    """

    event: Literal["metadata-built"] = "metadata-built"
    batch: int
    is_dummy: bool
    """Whether the batch has no real requests, as in graph capture or on an idle rank."""
    query_start_loc: list[int]
    query_start_loc_cpu: list[int]
    seq_lens: list[int]
    seq_lens_cpu_upper_bound: list[int]
    """Empty if this vLLM release gives none."""
    num_reqs: int
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    slot_mapping: list[int]
    block_table: list[list[int]]
    highest_block_past_batch: int = 0
    """The highest block id in the later rows of the buffer of which `block_table` is a view."""


class DummyScheduled(_Event):
    """The model runner made up a scheduler output, as it does to measure memory or to idle."""

    event: Literal["dummy-scheduled"] = "dummy-scheduled"
    query_lens: list[int]


class LogitsPlaced(_Event):
    """The model runner chose the rows of a batch for which it computes logits.

    The fields are those of vLLM's `InputBatch`.
    """

    event: Literal["logits-placed"] = "logits-placed"
    num_reqs: int
    query_start_loc: list[int]
    logits_indices: list[int]
    cu_num_logits: list[int]
    cu_num_logits_np: list[int]


class PaddingMarked(_Event):
    """A real batch's forward pass was given the mask of the tokens that MoE layers may skip."""

    event: Literal["padding-marked"] = "padding-marked"
    is_padding: list[bool]
    real_tokens: int


class StateRows(ValidatedModel):
    """The requests that a recurrent backend gives to one kind of kernel, such as its decodes.

    A field is None if the backend does not give it for these requests.
    """

    name: str
    """The name of the backend's tensor of state indices."""
    state_indices: list[int]
    """The block that holds each row's first state."""
    query_start_loc: list[int] | None
    has_initial_state: list[bool] | None
    num_accepted_tokens: list[int] | None


class RecurrentMetadataBuilt(_Event):
    """A recurrent backend, such as Mamba's, built its own metadata for a real batch.

    The first five fields are the backend's input, and the others are its output.
    """

    event: Literal["recurrent-metadata-built"] = "recurrent-metadata-built"
    query_start_loc: list[int]
    seq_lens: list[int]
    block_table: list[list[int]]
    num_accepted_tokens: list[int] | None
    num_actual_tokens: int
    rows: list[StateRows]
    num_requests: int
    """The sum of the backend's counts of prefill, decode and speculative requests."""
    num_tokens: int
    """The sum of the backend's counts of prefill, decode and speculative tokens."""


class StatesSeen(_Event):
    """The tokens, positions and state indices that one recurrent layer got in a forward pass.

    Only the recurrent (Mamba-style) layers of the built-in test models emit this event.
    """

    event: Literal["states-seen"] = "states-seen"
    batch: int
    kind: str
    tokens: list[int] = []
    positions: list[int] = []
    consumed: list[int] = []
    """For each row, how many tokens its recurrent state has consumed, including its own token."""
    groups: list[int] = []
    """The number of tokens in each request's speculative-decoding group."""
    indices: list[int] = []
    """For each row of the batch, the index of its state in the cache."""
    block_indices: dict[str, list[int]] = {}
    """vLLM's `block_idx_last_scheduled_token` and `block_idx_last_computed_token`, by name."""


class Stepped(_Event):
    """The engine finished one step."""

    event: Literal["stepped"] = "stepped"


class Added(_Event):
    """The client submitted a request to the engine, under the request id `request`.

    `index` is the request's position in the case's list of requests. A request with `n` > 1 gives
    an event for each `completion`.
    """

    event: Literal["added"] = "added"
    request: str
    index: int
    completion: int = 0
    prompt: list[int]
    adapter_load: int = 0
    """How many times the client had replaced an adapter's weights, when it loaded this one's."""
    stop_token: int | None = None
    """The token at which the request must stop, if there is one."""


class Aborted(_Event):
    """The client aborted a request."""

    event: Literal["aborted"] = "aborted"
    request: str


class Answered(_Event):
    """The client received output for a request."""

    event: Literal["answered"] = "answered"
    request: str
    tokens: list[int]
    """The tokens generated since the request's previous `Answered` event."""
    finish_reason: str | None = None
    """Why the completion ended, or None if it has not."""
    stop_reason: int | str | None = None
    logprobs: list[dict[int, float]] = []
    """For each of `tokens`, the top logprobs by token id."""


class PromptScored(_Event):
    """The client received a request's prompt logprobs."""

    event: Literal["prompt-scored"] = "prompt-scored"
    request: str
    logprobs: list[float]
    """The logprob of each prompt token after the first."""


class DraftInput(ValidatedModel):
    """One row of a drafter's input."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    token: int | None
    """None if the drafter received an embedding instead of a token id."""
    position: int
    state: list[float] = []
    slot: int | None = None


class Draft(ValidatedModel):
    """One token that a drafter proposed, with the logits and the input row that produced it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    token: int
    logits: list[float]
    read: list[float] = []
    """The hidden state that the drafter's LM head read to produce the logits."""
    given: DraftInput | None = None
    """The input row that produced the token, or None if ehs-repro could not identify the row."""


class Drafted(_Event):
    """What a draft model received and proposed for one request, in one drafting step.

    `start` and `end` delimit the positions that the target model has just computed, without those
    of rejected drafts.
    """

    event: Literal["drafted"] = "drafted"
    batch: int
    request: str
    drafter: str
    has_module_per_draft: bool = False
    """Whether each draft comes from another MTP module, which runs at the same positions."""
    start: int
    end: int
    accepted: int = 0
    rejected: int = 0
    """`accepted` and `rejected` count the drafts of the previous drafting step."""
    fed: list[list[float]] = []
    """For each position, the target model's hidden states fed to the drafter, concatenated."""
    context: list[DraftInput] = []
    """For each position, the input row of the drafter's first forward pass.

    This is empty if the drafter does not have one row per position.
    """
    drafts: list[Draft] = []


class Captured(_Event):
    """The source line at which the model captured each auxiliary hidden state.

    `sources` holds a `file:line` for each saved layer, in the order in which they are saved.
    """

    event: Literal["captured"] = "captured"
    sources: list[str]
    were_changed: list[bool]
    """For each state, whether its tensor changed between the capture and the model's return."""


class Stalled(_Event):
    """Requests were unfinished, but the engine made no progress for `steps` steps in a row."""

    event: Literal["stalled"] = "stalled"
    steps: int
    is_recomputing: bool = False
    """Whether the engine kept computing tokens without any output, rather than computing none."""


class Retained(_Event):
    """Every request had finished, but the engine still held some of their resources."""

    event: Literal["retained"] = "retained"
    amounts: dict[str, int]
    """How much of each resource was held, by a name such as "cache blocks in use"."""


class FileSaved(_Event):
    """vLLM's extraction connector started to write the file `name`."""

    event: Literal["file-saved"] = "file-saved"
    name: str


class ReaderChecked(_Event):
    """The functions that vLLM offers to clients were used to read and delete a file."""

    event: Literal["reader-checked"] = "reader-checked"
    waited_for_lock: bool
    kept_file_on_request: bool
    """Whether the cleanup with `keep_hidden_states=True` left the saved file in place."""
    files_left: int


class RankStarted(_Event):
    """A vLLM worker started in the process `pid`."""

    event: Literal["rank-started"] = "rank-started"
    pid: int


class Raced(_Event):
    """The race checker found two accesses to one buffer that no synchronization orders.

    `source` and `earlier_source` give the `file:line` of the second and of the first access.
    """

    event: Literal["raced"] = "raced"
    message: str
    source: str
    earlier_source: str
    stream: int
    """The stream of the earlier access. Delaying this stream reverses the order of the accesses."""
    detail: Detail


class RacesChecked(_Event):
    """The data race checker examined at least one memory access during a batch.

    This proves that the checker was active, so that a run in which it found no race can pass.
    """

    event: Literal["races-checked"] = "races-checked"


class Deadlocked(_Event):
    """The ranks are deadlocked. `stacks` holds each rank's stack, innermost frame first."""

    event: Literal["deadlocked"] = "deadlocked"
    stacks: dict[str, list[str]]


Owner = Cause | Literal["storage"]
"""Who is responsible for an exception. "storage" is a storage failure that the case injects."""

_REASON_PREFIXES = {
    "patch": "A fault in a patch, not in vLLM",
    "harness": "A fault in the harness (ehs-repro), not in vLLM",
    "virtual-gpu": "A limit of the virtual GPU, not a fault in vLLM",
    "machine": "A limit of this machine, not a fault in vLLM",
}


class Raised(_Event):
    """An exception was raised. `error` is the name of its type and `text` is its message."""

    event: Literal["raised"] = "raised"
    owner: Owner
    error: str
    text: str
    source: str
    function: str = ""
    refusal: Refusal | None = None
    """Set if the message shows that vLLM refused the configuration by design."""
    feature: str | None = None
    """The name, from cases/records/skips.toml, of a feature that the vLLM under test is missing."""
    keys: list[str] = []
    """The keys of the case's engine settings that vLLM refuses."""
    missing: str | None = None
    """The kernel that the virtual GPU does not implement, or the name not found in vLLM."""

    @property
    def message(self) -> str:
        return f"{self.error}: {self.text} (at {self.source})"

    @property
    def reason(self) -> str:
        """One line for the report, for an exception that is not vLLM's fault.

        It says what is responsible instead, such as a patch, ehs-repro or the machine.
        """
        if self.owner in ("reference", "no-config"):
            return f"There is no reference model to compare vLLM's results with: {self.text}."
        if self.owner not in _REASON_PREFIXES or self.error == "PatchError":
            return self.text
        prefix = _REASON_PREFIXES[self.owner]
        if self.missing and self.owner == "virtual-gpu":
            return f"{prefix}: {self.missing} has no CPU implementation (at {self.source})"
        if self.missing and self.error in ("ImportError", "ModuleNotFoundError"):
            return f"{prefix}: the vLLM under test has no {self.missing} (at {self.source})"
        return f"{prefix}: {self.message}"


class Logged(_Event):
    """A vLLM process other than the client's logged an exception.

    The exception is reported only if the client's own call also fails. `is_refusal` is True if vLLM
    was rejecting its arguments, as opposed to crashing.
    """

    event: Literal["logged"] = "logged"
    raised: Raised
    is_refusal: bool


Event = Annotated[
    SchedulerBuilt
    | RunnerBuilt
    | CodePathsTaken
    | Scheduled
    | Reached
    | Replayed
    | CacheWritten
    | MetadataBuilt
    | DummyScheduled
    | LogitsPlaced
    | PaddingMarked
    | RecurrentMetadataBuilt
    | FileSaved
    | ReaderChecked
    | StatesSeen
    | Stepped
    | Added
    | Aborted
    | Answered
    | PromptScored
    | Drafted
    | Captured
    | Stalled
    | Retained
    | RankStarted
    | Raced
    | RacesChecked
    | Deadlocked
    | Logged
    | Raised,
    Field(discriminator="event"),
]
# Pydantic's string cache would keep request names, which a soak would report as a memory leak.
EVENT: TypeAdapter[Event] = TypeAdapter(Event, config=ConfigDict(cache_strings="keys"))

_Kind = TypeVar("_Kind")


def last(kind: type[_Kind], events: Sequence[Event]) -> _Kind | None:
    """Return the most recent event of the given type, or None if there is none."""
    return next((event for event in reversed(events) if isinstance(event, kind)), None)
