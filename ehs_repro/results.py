"""The result of running one test case.

The worker process that runs vLLM writes it as JSON, and the command-line process reads it.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from .base_model import ValidatedModel
from .final_state import FinalState
from .outcomes import CAUSES, KINDS, Cause, Kind, KindTraits, Verdict

Answer = Literal["safe", "unsafe", "will-not-start", "not-tested"]
"""The overall conclusion of `ehs-repro check`."""
Card = Literal["l40s", "h100", "b200"]
"""The GPU models that the virtual GPU can present to vLLM."""
Reference = Literal["transformers", "vllm"]
"""What computes the expected hidden states: Transformers, or vLLM run without extraction."""

Detail = Literal[
    # For a wrong row.
    "embedding-only",
    "final-only",
    "stray-draft",
    # For a wrong token of a request that has a bad word.
    "bad-word",
    # For a saved file.
    "no-rows",
    "token-ids",
    "named-in-reply",
    # For a false prefix cache hit: the input in which the two requests differ.
    "tokens",
    "next-token",
    "embeddings",
    "embedding-mask",
    "image",
    "adapter",
    "adapter-folder",
    "adapter-weights",
    "cache-salt",
    "skipped-cache",
    # For bad metadata: a dummy batch has a sequence that is longer than its `max_seq_len`.
    "long-dummy",
    # For a hang.
    "unfreed-blocks",
    # For a race: the kind of the later access.
    "host-access",
    "device-access",
    "freed-buffer",
    # For a draft token: the drafter input that differs.
    "token",
    "position",
    "hidden-state",
    "carried-state",
    "cache-slot",
]
"""A subtype of a finding's `kind`, which separates different faults of the same kind."""

DraftOracle = Literal["lossless", "invariant", "parity"]
"""The three checks on a drafter model in speculative decoding.

`lossless`: the generated tokens are the same as without a drafter. `invariant`: the draft logits
match those of the same tokens run as a single request in eager mode. `parity`: the drafter's inputs
and logits match those that its training code would compute.
"""

IdState = Literal["right", "wrong", "crashes", "refused"]
"""The outcome of asking vLLM to save one layer id."""

WriteCause = Literal["padding-write", "double-write", "overwritten", "never-written"]
"""How a slot of the hidden-state cache came to hold the wrong contents."""

Condition = Literal[
    "abort-decoding",
    "abort-in-last-block",
    "abort-queued",
    "abort-running",
    "adapter-reloaded",
    "async-scheduling",
    "beside-the-limit",
    "block-edge",
    "block-reuse",
    "cache-salt",
    "chunked-prefill",
    "cross-rank-padding",
    "custom-paths",
    "decode-step",
    "decode-without-new-block",
    "draftless-step",
    "drafts-accepted",
    "drafts-mixed",
    "drafts-rejected",
    "dummy-batch",
    "embedding-id",
    "final-id",
    "float16",
    "fp8-cache",
    "full-cache",
    "fused-all-reduce",
    "graph-edge",
    "graph-replay",
    "high-block",
    "high-token-id",
    "hybrid-cache",
    "image",
    "inner-ids-alone",
    "isolated-prefix",
    "last-chunk-without-new-block",
    "late-arrival",
    "length-limit",
    "lookahead-past-table",
    "long-prompt",
    "lora",
    "many-sequences",
    "missed-step",
    "mixed-prompt",
    "multi-connector",
    "offload-restored",
    "offloading-size",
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
    "quantized-cache",
    "quantized-layers",
    "refusal",
    "repeated-block",
    "repeated-token",
    "runner-v1",
    "runner-v2",
    "sampling-changed-output",
    "sequence-parallel",
    "several-adapters",
    "several-completions",
    "several-prompts",
    "short-group",
    "stop-string",
    "stop-token",
    "storage-failure",
    "streamed",
    "tensor-ranks",
]
"""Something that was observed to happen during a run. JSON reports list these under `edges`."""

CONDITIONS: dict[Condition, str] = {
    "abort-decoding": "A request is aborted after it has generated at least one token.",
    "abort-in-last-block": (
        "A request is aborted in the middle of prefill, when only part of its prompt's last cache "
        "block has been computed."
    ),
    "abort-queued": "A request is aborted before it was ever scheduled.",
    "abort-running": "A request is aborted after it was scheduled at least once.",
    "adapter-reloaded": (
        "A request uses a LoRA adapter whose name or folder had held other weights."
    ),
    "async-scheduling": "The engine runs with async scheduling.",
    "beside-the-limit": (
        "A request that has room for its draft tokens shares a batch with one that is too close "
        "to `max_model_len` for them."
    ),
    "block-edge": "A prompt's length is within one token of a multiple of the block size.",
    "block-reuse": "A request without a prefix cache hit is given a block that was used before.",
    "cache-salt": "A request with a cache salt is scheduled.",
    "chunked-prefill": (
        "A step computes only part of a request's prompt, and leaves the rest for later."
    ),
    "cross-rank-padding": (
        "A data-parallel rank's batch is padded to match another rank's, beyond the CUDA graph "
        "size that it would need by itself."
    ),
    "custom-paths": "vLLM's extraction connector lets a request choose the path of its file.",
    "decode-step": "A request runs a step after its whole prompt has been computed.",
    "decode-without-new-block": "A decode step allocates no new block for its request.",
    "draftless-step": "With speculation on, a request decodes one token with no draft tokens.",
    "drafts-accepted": "In one step, the target model accepts all of a request's draft tokens.",
    "drafts-mixed": "In one step, the target model accepts only some of a request's draft tokens.",
    "drafts-rejected": "In one step, the target model rejects all of a request's draft tokens.",
    "dummy-batch": "A worker runs a dummy batch, as an idle data-parallel rank does.",
    "embedding-id": "A saved file that was verified includes layer id 0, the embedding.",
    "final-id": "A saved file that was verified includes layer id N, the last layer's output.",
    "float16": "The model runs in float16.",
    "fp8-cache": "An attention layer has an fp8 KV cache.",
    "full-cache": "A scheduled step leaves the cache with no free blocks.",
    "fused-all-reduce": "A fusion pass of vLLM's merged an all-reduce with the norm after it.",
    "graph-edge": (
        "A batch's token count is equal to, one below or one above a CUDA graph capture size "
        "that is larger than 4."
    ),
    "graph-replay": "A batch runs by replaying a CUDA graph.",
    "high-block": "A request holds a block whose number is above 65,536.",
    "high-token-id": "A prompt contains a token id above 65,536.",
    "hybrid-cache": "The KV cache has a group for recurrent layers, such as GDN or Mamba.",
    "image": "A request with an image is scheduled.",
    "inner-ids-alone": (
        "A saved file that was verified includes neither the embedding (layer id 0) nor the last "
        "layer's output (layer id N)."
    ),
    "isolated-prefix": (
        "A request starts while the prefix cache holds blocks with the same token ids, which it "
        "must not use because another input differs, such as the adapter."
    ),
    "last-chunk-without-new-block": "The step that finishes a prompt allocates it no new block.",
    "late-arrival": "A new request joins a batch that contains a request that is already running.",
    "length-limit": "A request reaches a length of at least `max_model_len - 1` computed tokens.",
    "lookahead-past-table": (
        "A request's tokens plus its speculative lookahead exceed what the model runner's block "
        "table can address."
    ),
    "long-prompt": "More than 4,096 tokens of one prompt are computed.",
    "lora": "A request with a LoRA adapter is scheduled.",
    "many-sequences": "One batch contains more than 128 requests.",
    "missed-step": "A running request is scheduled again after being left out of the last batch.",
    "mixed-prompt": "A request whose prompt has both embeddings and token ids is scheduled.",
    "multi-connector": "vLLM runs its KV connectors inside a MultiConnector.",
    "offload-restored": (
        "A request's blocks, which had been evicted from the GPU, are loaded back from the CPU."
    ),
    "offloading-size": "The engine has `kv_offloading_size` set.",
    "one-token-in-used-state": (
        "A one-token prompt is given a block that last held another request's recurrent state."
    ),
    "one-token-prompt": "A request's first step computes only one prompt token, at position 0.",
    "output-rows": (
        "A request sets `include_output_tokens`, and ehs-repro checks the hidden states saved for "
        "its generated tokens."
    ),
    "own-process": "A model runner is in a different process from the scheduler.",
    "padded-replay": "A recurrent layer runs in a CUDA graph replay that has padding rows.",
    "padded-short-group": (
        "In a padded CUDA graph replay, a Gated DeltaNet layer gets a speculative decode request "
        "with fewer than the usual `1 + num_speculative_tokens` tokens."
    ),
    "padded-write": "A write to the hidden-state cache includes padding rows.",
    "padding-while-last-slot-live": (
        "A write to the hidden-state cache includes padding rows (slot -1) while the cache's last "
        "slot, which they could overwrite, holds a request's data."
    ),
    "past-drafters-limit": "A sequence grows longer than the drafter's own `max_model_len`.",
    "past-windows": (
        "Prefill reaches a prompt position beyond the size of the model's widest sliding window or "
        "attention chunk."
    ),
    "pipeline-stages": "The model runs on more than one pipeline-parallel stage.",
    "preemption": "The scheduler preempts a request.",
    "prefill-after-prefill": (
        "A request's prefill starts in the batch right after one that finished a request's prefill."
    ),
    "prefix-hit": "A request starts with some of its tokens already in the prefix cache.",
    "prompt-embeds": "A request whose prompt is given as embeddings is scheduled.",
    "prompt-logprobs": "A request's prompt logprobs are compared with their expected values.",
    "quantized-cache": "An attention layer has a quantized KV cache of any type.",
    "quantized-layers": "The loaded model has quantized weights.",
    "refusal": "vLLM rejects the settings, for the reason in the case file's `expect_refusal` key.",
    "repeated-block": (
        "A prompt copies a range of tokens from another prompt (the request's `repeats` key), and "
        "its prefix cache hit extends at least to the start of that range."
    ),
    "repeated-token": (
        "The tokens that a request should generate include the same token twice in a row, not "
        "counting the last token."
    ),
    "runner-v1": "vLLM uses model runner V1.",
    "runner-v2": "vLLM uses model runner V2.",
    "sampling-changed-output": (
        "A request's sampling settings, such as a penalty, change the tokens that it should "
        "generate."
    ),
    "sequence-parallel": "vLLM runs the mixture-of-experts layers with sequence parallelism.",
    "several-adapters": "One batch contains requests with different LoRA adapters.",
    "several-completions": "At least two completions of a request with `n` above 1 are scheduled.",
    "several-prompts": (
        "One HTTP request carries several prompts, and the server answers them in a single "
        "response."
    ),
    "short-group": (
        "A request reaches `max_model_len`, so its decode step has fewer than the usual `1 + "
        "num_speculative_tokens` tokens."
    ),
    "stop-string": "A request ends at its stop string.",
    "stop-token": "A request ends at its stop token or at the EOS token.",
    "storage-failure": (
        "The connector cannot write a file, because the case's `storage` key simulates a full disk "
        "or a forbidden folder."
    ),
    "streamed": "The server sends a response as a stream.",
    "tensor-ranks": "The model runs on more than one tensor-parallel rank.",
}
"""The meaning of each event that a run can report.

scripts/write-docs generates docs/conditions.md from this.
"""


CODE_PATH_KEYS = ("compiler_passes", "backends", "not_exercised")
"""The lists in a result that say which of vLLM's optimized code paths ran."""


class _Record(ValidatedModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)  # Deferred for fast start-up.


class Finding(_Record):
    """One thing that was wrong in a run, and where it was seen."""

    kind: Kind
    message: str
    request: int | None = None
    rows: list[int] = []
    cause: WriteCause | None = None
    """How the cache slot was damaged, such as by a padding row's write, if that was observed."""
    slots: list[int] = []
    step: int | None = None
    padding_rows: int | None = None
    source: str | None = None
    """The file and line that wrote the slots or raised the exception. For a leak, what grows."""
    function: str | None = None
    """For an exception: the vLLM function that raised it."""
    error: str | None = None
    """For an exception: the name of its type."""
    detail: Detail | None = None
    position: int | None = None
    """For a draft token: its position in the sequence."""
    depth: int | None = None
    """For a draft token: its index within its drafting step, counted from 1."""
    misread: str | None = None
    """For a wrong draft token: the setting in the drafter's config that vLLM applies wrongly.

    Examples are `is_causal = true` and `layer-ids`.
    """
    bug: str | None = None
    """The name of the known vLLM bug (a file in cases/records/bugs) that matches, if any."""
    cured_by: str | None = None
    """The name of the fix that made this finding disappear in a rerun.

    It is set only if the finding matched no known bug's symptoms. The rerun is then the only
    evidence for the name in `bug`.
    """
    rank: int | None = None
    """The rank on which the finding occurred, if there are several."""
    stream: int | None = None
    """For a data race: the CUDA stream that made the earlier of the two accesses."""
    earlier_source: str | None = None
    """For a race: the file and line of the earlier access."""
    other_order: Literal["harmful", "harmless", "not-played"] | None = None
    """For a data race: whether a rerun with the two accesses in reverse order damaged the output.

    The rerun delays the CUDA stream of the earlier access for as long as synchronization allows.
    "not-played" means that there was no such rerun, or that it neither passed nor failed.
    """
    stacks: dict[str, list[str]] = {}
    """For a deadlock: each rank's stack, innermost frame first."""
    edges: list[Condition] = []
    """The events, such as "prefix-hit", that occurred for this request (keys of CONDITIONS).

    If `request` is None, they are the events of the whole run.
    """

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.kind]

    @property
    def is_misplaced(self) -> bool:
        """Whether the wrong rows hold values that belong elsewhere.

        The values may be those of another position, another request, a padding row or a draft
        token.
        """
        return self.traits.is_misplaced or self.detail == "stray-draft"

    @property
    def is_race(self) -> bool:
        return self.kind == "stream-race"


class RequestResult(_Record):
    """What vLLM saved for one completion of one request.

    It also records how the saved token ids and hidden states differ from the expected values.
    """

    request_index: int
    completion: int = 0
    """The index of the completion, for a request with `n` greater than 1."""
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
    """For each index along the saved tensor's layer axis, the layer id whose states it holds.

    An entry is None if the values match no layer.
    """
    wrong_layers: list[int] = []
    """The requested layer ids whose saved states are wrong."""


class Holding(_Record):
    """The cache blocks that one request holds, and the number of its tokens in them."""

    request: int
    blocks: list[int]
    tokens: int


class CacheMap(_Record):
    """A snapshot of which request holds which cache blocks at one engine step."""

    step: int
    block_size: int
    num_blocks: int
    holdings: list[Holding]


class Gap(_Record):
    """A test within a failed case that neither passed nor failed, and the reason why.

    An example is a follow-up run on two ranks that ended in an error.
    """

    cause: Cause
    reason: str


class Result(_Record):
    """The verdict, findings and measurements for one case. docs/results.md lists the JSON keys."""

    case: str
    verdict: Verdict
    cause: Cause | None = None
    """Why the result is not a pass. None for a pass."""
    reason: str = ""
    gaps: list[Gap] = []
    """The case's extra runs, such as the run on two ranks, that neither passed nor failed."""
    lacks: list[str] = []
    """The features that this vLLM does not support and that the case, or some layer ids, needed."""
    model: str | None = None
    """The name of a built-in test model or of an architecture."""
    seconds: float = 0.0
    max_abs_diff: float | None = None
    """The largest absolute difference between saved and expected hidden states.

    Only values that are wrong by more than `tolerance` count.
    """
    raw_abs_diff: float | None = None
    """The largest absolute difference between saved and expected hidden states.

    Differences within `tolerance` count too.
    """
    relative_diff: float | None = None
    """The largest distance of a saved vector from the expected one, relative to its norm.

    It is set for a real architecture.
    """
    tolerance: float | None = None
    ids: dict[str, IdState] = {}
    """From `ehs-repro models`: for each layer id, "right", "wrong", "crashes" or "refused"."""
    final_state: FinalState | None = None
    """From `models` and `check`: how the model's logits follow from its last layer id."""
    oracles: dict[DraftOracle, Literal["right", "wrong"]] = {}
    """The outcome of each check on a drafter model, such as that it leaves the output unchanged.

    `DraftOracle` describes the checks. Those that do not apply to the drafter are left out.
    """
    drafter: str | None = None
    """The name of vLLM's class for the drafter."""
    mismatch_requests: list[int] = []
    requests: list[RequestResult] = []
    findings: list[Finding] = []
    notes: list[str] = []
    edges: list[Condition] = []
    """The events that occurred in the run, such as "preemption" (keys of CONDITIONS)."""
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
    """The GPU model that vLLM saw."""
    attention_backend: str | None = None
    compiler_passes: list[str] = []
    """The class names of vLLM's fusion passes that matched."""
    backends: list[str] = []
    """vLLM's classes for the MoE and quantized matmul kernels, and the library functions called."""
    not_exercised: list[str] = []
    """What vLLM would have used on a real GPU of this model, and did not use in this run."""
    reference: Reference | None = None
    """For an architecture: the implementation whose states and logits vLLM was compared with."""
    quantization: str | None = None
    """The quantization format of the checkpoint's weights."""
    torch: str | None = None
    cuda_runtime: str | None = None
    device: str | None = None
    peak_memory_mb: int | None = None
    log: str | None = None
    bad_input: bool = False
    """Whether vLLM showed that the case itself is invalid, for example by an unknown engine key."""
    refused_keys: list[str] = []
    """The keys of the case's engine table that vLLM refuses."""
    missing: str | None = None
    """For a result without a verdict: the kernel that has no CPU implementation, or the name that
    was not found in vLLM.
    """
    expectation: Literal["known", "missing", "different"] | None = None
    """With `--expect-known`: how the result compares with the bugs known for this vLLM release.

    "known" means that exactly those bugs occurred, "missing" that the case did not fail, and
    "different" that it failed in another way.
    """

    @model_validator(mode="before")
    @classmethod
    def _older_reports_have_no_cause(cls, fields: Any) -> Any:
        """Derive `cause` (why a case did not pass) from the verdict.

        This is for reports written before that key existed.
        """
        if not isinstance(fields, dict) or "cause" in fields:
            return fields
        error_cause = "bad-input" if fields.get("bad_input") else "harness"
        causes = {"fail": "vllm", "skip": "not-applicable", "error": error_cause}
        return fields | {"cause": causes.get(str(fields.get("verdict")))}

    @model_validator(mode="after")
    def _a_pass_is_clean(self) -> "Result":
        if (self.verdict == "pass") != (self.cause is None):
            raise ValueError("a pass must have no cause, and every other verdict must have one")
        if self.verdict == "pass" and (self.max_abs_diff != 0 or self.findings):
            raise ValueError("a pass must have a max_abs_diff of 0 and no findings")
        return self

    def with_code_paths_of(self, others: Iterable["Result"]) -> "Result":
        """Return a copy that also lists the passes and backends of other runs of the same model."""
        runs = [self, *others]
        lists = {
            key: {name for run in runs for name in getattr(run, key)} for key in CODE_PATH_KEYS
        }
        return self.changed(**{key: sorted(names) for key, names in lists.items()})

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
        """Whether the case passed or failed, as opposed to being skipped or ending in an error."""
        return CAUSES[self.cause].has_verdict

    @property
    def engine_died(self) -> bool:
        return any(finding.traits.kills_engine for finding in self.findings)

    @property
    def needs_control(self) -> bool:
        """Whether a control run is needed before vLLM is blamed for this failure.

        A control run repeats the case without hidden-state extraction, or without the drafter. It
        is needed for findings such as a crash, which could also come from ehs-repro having built
        the model wrongly. In that case the control run fails too.
        """
        return any(finding.traits.needs_control for finding in self.findings)

    @property
    def accepted(self) -> bool:
        """Whether the case failed, but in an expected way that does not affect the exit status.

        An example is a failure caused only by known bugs, with --expect-known.
        """
        return self.expectation == "known"


def describe_rows(rows: Iterable[int]) -> str:
    """Format row numbers as ranges: `[3, 4, 5, 9]` becomes "rows 3-5, 9"."""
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
    """Return a count with its noun in the singular or plural, such as "1 file" or "2 files"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
