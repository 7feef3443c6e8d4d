"""What running a case gave. The worker writes this format and the controller reads it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, model_validator

Verdict = Literal["pass", "fail", "skip", "error"]

Kind = Literal[
    # What a wrong saved row holds.
    "zeros",
    "nan",
    "padding",
    "other-request",
    "shifted",
    "other-layer",
    "leftover",
    "wrong-context",
    "wrong-values",
    # The saved file as a whole.
    "missing-file",
    "missing-path",
    "missing-rows",
    "wrong-shape",
    "wrong-token-ids",
    "wrong-format",
    "stray-file",
    # What a client meets when it reads.
    "missing-lock",
    "lock-held",
    "unfinished-file",
    # Damage in the cache that reached no file.
    "cache-damage",
    # Generation and the engine.
    "wrong-tokens",
    "wrong-logits",
    "not-refused",
    "block-table-overflow",
    "bad-group",
    "stale-state",
    "stale-index",
    "stream-race",
    "exception",
    "crash",
    "hang",
]

IdState = Literal["right", "wrong", "crashes", "refused"]

WriteCause = Literal["padding-write", "double-write", "overwritten", "never-written"]

Condition = Literal[
    "abort-decoding",
    "abort-in-last-block",
    "abort-queued",
    "abort-running",
    "block-edge",
    "block-reuse",
    "chunked-prefill",
    "cross-rank-padding",
    "draftless-step",
    "dummy-batch",
    "full-cache",
    "graph-edge",
    "graph-replay",
    "late-arrival",
    "length-limit",
    "lookahead-past-table",
    "one-token-in-used-state",
    "one-token-prompt",
    "output-rows",
    "padded-replay",
    "padded-short-group",
    "padded-write",
    "padding-while-last-slot-live",
    "preemption",
    "prefix-hit",
    "prompt-embeds",
    "repeated-block",
    "repeated-token",
    "several-completions",
    "several-prompts",
    "short-group",
    "stop-string",
    "storage-failure",
    "streamed",
]


class _Record(BaseModel):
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
    """The file and line that wrote the slots, or raised the exception."""
    rank: int | None = None
    """Where there are several."""
    stream: int | None = None
    """Of a race: the stream of the earlier access."""
    other_order: Literal["harmful", "harmless", "not-played"] | None = None
    """Of a race: what came of running that stream as late as its waits allow."""
    stacks: dict[str, list[str]] = {}
    """Of a deadlock: each rank's, innermost first."""
    edges: list[Condition] = []
    """The conditions that this request met, or the whole run if no request is named."""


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


class Result(_Record):
    case: str
    verdict: Verdict
    reason: str = ""
    seconds: float = 0.0
    max_abs_diff: float | None = None
    raw_abs_diff: float | None = None
    relative_diff: float | None = None
    """For an architecture: the largest error of a vector, as a share of its length."""
    tolerance: float | None = None
    ids: dict[str, IdState] = {}
    """From `models`: what came of asking for each layer id."""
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

    @model_validator(mode="after")
    def _a_pass_is_clean(self) -> "Result":
        if self.verdict == "pass" and (self.max_abs_diff != 0 or self.findings):
            raise ValueError("a pass has a max_abs_diff of 0 and no findings")
        return self

    @property
    def accepted(self) -> bool:
        return self.expectation == "known"


def describe_rows(rows: list[int]) -> str:
    """`[3, 4, 5, 9]` as "rows 3-5, 9"."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and row == runs[-1][1] + 1:
            runs[-1][1] = row
        else:
            runs.append([row, row])
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:6]]
    more = ", ..." if len(runs) > 6 else ""
    return f"{'row' if len(rows) == 1 else 'rows'} {', '.join(spans)}{more}"
