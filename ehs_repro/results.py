"""What running a case gave. The worker writes this format and the controller reads it."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from .base_model import ValidatedModel
from .outcomes import CAUSES, KINDS, Cause, Kind, KindTraits, Verdict

Answer = Literal["safe", "unsafe", "will-not-start", "not-tested"]
Card = Literal["l40s", "h100"]
Reference = Literal["transformers", "vllm"]

Detail = Literal[
    # Of a wrong row.
    "embedding-only",
    "final-only",
    "stray-draft",
    # Of a file.
    "no-rows",
    "token-ids",
    "named-in-reply",
    # Of a race: its later access.
    "host-access",
    "device-access",
    "freed-buffer",
    # Of a draft: the input that differs.
    "token",
    "position",
    "hidden-state",
    "carried-state",
    "cache-slot",
]
"""What tells a finding from others of its kind."""

DraftOracle = Literal["lossless", "invariant", "parity"]

IdState = Literal["right", "wrong", "crashes", "refused"]

WriteCause = Literal["padding-write", "double-write", "overwritten", "never-written"]

Condition = Literal[
    "abort-decoding",
    "abort-in-last-block",
    "abort-queued",
    "abort-running",
    "async-scheduling",
    "beside-the-limit",
    "block-edge",
    "block-reuse",
    "chunked-prefill",
    "cross-rank-padding",
    "decode-step",
    "decode-without-new-block",
    "draftless-step",
    "drafts-accepted",
    "drafts-mixed",
    "drafts-rejected",
    "dummy-batch",
    "embedding-id",
    "final-id",
    "fp8-cache",
    "full-cache",
    "graph-edge",
    "graph-replay",
    "high-block",
    "high-token-id",
    "hybrid-cache",
    "image",
    "inner-ids-alone",
    "last-chunk-without-new-block",
    "late-arrival",
    "length-limit",
    "lookahead-past-table",
    "long-prompt",
    "many-sequences",
    "missed-step",
    "one-token-in-used-state",
    "one-token-prompt",
    "output-rows",
    "own-process",
    "padded-replay",
    "padded-short-group",
    "padded-write",
    "padding-while-last-slot-live",
    "past-drafters-limit",
    "past-windows",
    "pipeline-stages",
    "preemption",
    "prefill-after-prefill",
    "prefix-hit",
    "prompt-embeds",
    "prompt-logprobs",
    "quantized-layers",
    "refusal",
    "repeated-block",
    "repeated-token",
    "runner-v1",
    "runner-v2",
    "sequence-parallel",
    "several-completions",
    "several-prompts",
    "short-group",
    "stop-string",
    "storage-failure",
    "streamed",
    "tensor-ranks",
]
"""Something that was seen to happen in a run. In JSON, these are `edges`."""


class _Record(ValidatedModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)  # To start quickly.


class Finding(_Record):
    kind: Kind
    message: str
    request: int | None = None
    rows: list[int] = []
    cause: WriteCause | None = None
    slots: list[int] = []
    step: int | None = None
    padding_rows: int | None = None
    source: str | None = None
    """The file and line that wrote the slots, or raised the exception. Of a leak, what grows."""
    function: str | None = None
    error: str | None = None
    """Of an exception: the function of vLLM's that raised, and the type."""
    detail: Detail | None = None
    position: int | None = None
    depth: int | None = None
    """Of a draft: the position that it is for, and its place in its round, from 1."""
    misread: str | None = None
    """Of a draft: what vLLM takes its config to say, as `is_causal = true`, or `layer-ids`."""
    bug: str | None = None
    """The name of its record, if it has one for this release."""
    cured_by: str | None = None
    """The fix of that bug, where only a run with the fix has shown the finding to be of it."""
    rank: int | None = None
    """Where there are several."""
    stream: int | None = None
    earlier_source: str | None = None
    """Of a race: the stream of the earlier access, and its file and line."""
    other_order: Literal["harmful", "harmless", "not-played"] | None = None
    """Of a race: what came of running that stream as late as its waits allow."""
    stacks: dict[str, list[str]] = {}
    """Of a deadlock: each rank's, innermost first."""
    edges: list[Condition] = []
    """The conditions that this request met, or the whole run if no request is named."""

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.kind]

    @property
    def is_misplaced(self) -> bool:
        return self.traits.is_misplaced or self.detail == "stray-draft"

    @property
    def is_race(self) -> bool:
        return self.kind == "stream-race"


class RequestResult(_Record):
    request_index: int
    completion: int = 0
    """Which of its `n`."""
    prompt_len: int
    token_ids_match: bool | None = None
    hidden_states_shape: list[int] | None = None
    max_abs_diff: float | None = None
    raw_abs_diff: float | None = None
    relative_diff: float | None = None
    mismatch_rows: list[int] = []
    last_row_sum: float | None = None
    last_row_mean: float | None = None
    hidden_states_path: str | None = None
    generated_tokens: int = 0
    aborted: bool = False
    column_layers: list[int | None] | None = None
    wrong_layers: list[int] = []


class Holding(_Record):
    request: int
    blocks: list[int]
    tokens: int


class CacheMap(_Record):
    step: int
    block_size: int
    num_blocks: int
    holdings: list[Holding]


class Gap(_Record):
    """A part of a trial that has no verdict, beside a part that failed."""

    cause: Cause
    reason: str


class Result(_Record):
    case: str
    verdict: Verdict
    cause: Cause | None = None
    reason: str = ""
    gaps: list[Gap] = []
    lacks: list[str] = []
    """The features for want of which it, or some of its ids, did not run."""
    model: str | None = None
    """One of the harness's own, or an architecture."""
    seconds: float = 0.0
    max_abs_diff: float | None = None
    raw_abs_diff: float | None = None
    relative_diff: float | None = None
    """For an architecture: the largest error of a vector, as a share of its length."""
    tolerance: float | None = None
    ids: dict[str, IdState] = {}
    """From `models`: what came of asking for each layer id."""
    oracles: dict[DraftOracle, Literal["right", "wrong"]] = {}
    """With a real drafter: what each oracle that could be applied says."""
    drafter: str | None = None
    """vLLM's class for it."""
    mismatch_requests: list[int] = []
    requests: list[RequestResult] = []
    findings: list[Finding] = []
    notes: list[str] = []
    edges: list[Condition] = []
    steps: int = 0
    cache: CacheMap | None = None
    enforce_eager: bool = False
    mask_padding: bool = False
    prompt_lengths: list[int] = []
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    total_prompt_tokens: int = 0
    runner: str | None = None
    card: str | None = None
    """The one that vLLM saw."""
    attention_backend: str | None = None
    reference: Reference | None = None
    """For an architecture: whose states and logits it was held to."""
    quantization: str | None = None
    """The format of its checkpoint's weights."""
    torch: str | None = None
    cuda_runtime: str | None = None
    device: str | None = None
    peak_memory_mb: int | None = None
    log: str | None = None
    bad_input: bool = False
    """The target showed the case itself to be wrong, as with an unknown engine key."""
    refused_keys: list[str] = []
    """The keys of the case's engine table that vLLM refuses."""
    missing: str | None = None
    """With no verdict: the stand-in that is lacking, or the name that was not found in vLLM."""
    expectation: Literal["known", "missing", "different"] | None = None
    """With `--expect-known`: how this compares with a failure that the case records."""

    @model_validator(mode="before")
    @classmethod
    def _older_reports_have_no_cause(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "cause" in fields:
            return fields
        of_an_error = "bad-input" if fields.get("bad_input") else "harness"
        causes = {"fail": "vllm", "skip": "not-applicable", "error": of_an_error}
        return fields | {"cause": causes.get(str(fields.get("verdict")))}

    @model_validator(mode="after")
    def _a_pass_is_clean(self) -> "Result":
        if (self.verdict == "pass") != (self.cause is None):
            raise ValueError("all but a pass has a cause")
        if self.verdict == "pass" and (self.max_abs_diff != 0 or self.findings):
            raise ValueError("a pass has a max_abs_diff of 0 and no findings")
        return self

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failed(self) -> bool:
        return self.verdict == "fail"

    @property
    def skipped(self) -> bool:
        return self.verdict == "skip"

    @property
    def errored(self) -> bool:
        return self.verdict == "error"

    @property
    def has_verdict(self) -> bool:
        """Whether it passed or failed."""
        return CAUSES[self.cause].has_verdict

    @property
    def engine_died(self) -> bool:
        return any(finding.traits.kills_engine for finding in self.findings)

    @property
    def needs_control(self) -> bool:
        return any(finding.traits.needs_control for finding in self.findings)

    @property
    def accepted(self) -> bool:
        return self.expectation == "known"


def describe_rows(rows: Iterable[int]) -> str:
    """`[3, 4, 5, 9]` as "rows 3-5, 9"."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and row == runs[-1][1] + 1:
            runs[-1][1] = row
        else:
            runs.append([row, row])
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:6]]
    more = ", ..." if len(runs) > 6 else ""
    is_one_row = len(runs) == 1 and runs[0][0] == runs[0][1]
    return f"{'row' if is_one_row else 'rows'} {', '.join(spans)}{more}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
