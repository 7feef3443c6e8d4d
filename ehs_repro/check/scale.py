"""Scales the sizes in the user's `vllm serve` arguments down, so that they run quickly on a CPU.

The server gets all of the user's arguments. The lists here only say which of them also apply to the
further runs that step an engine directly.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from ..cases import BLOCK_SIZE, MAX_MODEL_LEN, PARALLEL_SIZES, Case
from ..catalog.validation import validate
from ..errors import NoVerdictError, SavesNothingError, WillNotStartError
from ..formats.protocol import Connector
from . import drafter, layers
from .changes import flag_for
from .connectors import ConnectorPlan, plan_connectors

_KEPT = (
    "enforce_eager",
    "enable_prefix_caching",
    "async_scheduling",
    "scheduling_policy",
    "disable_hybrid_kv_cache_manager",
    "optimization_level",
    "performance_mode",
    "prefix_caching_hash_algo",
    "scheduler_reserve_full_isl",
    "kv_cache_dtype",
)
# These arguments apply only to the user's architecture, not to the built-in test model.
_MODEL_SETTINGS = ("model_impl", "language_model_only", "attention_backend", "swa_bounded_replay")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_OFFLOADED_GIB = 0.05
_MAX_SEQUENCES = 8
_STAMPED_DEPTH = 24


@dataclass
class Plan:
    """The scaled-down cases for the user's arguments, and the report's notes on what changed."""

    cases: list[Case]
    """Two cases with the scaled-down settings: the first with a tiny KV cache, the second larger.

    Both use the built-in "stamped" test model, whose hidden states encode their token, position and
    layer.
    """
    given: dict[str, Any] = field(default_factory=dict)
    """The user's engine arguments that differ from vLLM's defaults."""
    connectors: ConnectorPlan = field(default_factory=ConnectorPlan)
    notes: list[str] = field(default_factory=list)
    """Sentences that say how the test differs from the user's server."""
    not_run: list[str] = field(default_factory=list)
    """Phrases for what could change the saved states and is not run, so the answer is not "safe".
    """
    offloading: dict[str, Any] = field(default_factory=dict)
    """The engine settings for --kv-offloading-size, at a small size."""
    ids: list[int] = field(default_factory=list)
    """The layer ids to test, as the user gave them, before they are mapped onto a smaller model."""
    parallelism: dict[str, Any] = field(default_factory=dict)
    model_settings: dict[str, Any] = field(default_factory=dict)
    """The engine settings, such as `model_impl`, for the user's model but not for test models."""
    dtype: Any = None
    """The value of --dtype, which applies to the user's model but not to test models."""
    speculation: drafter.Speculation | None = None
    """The speculative decoding settings, if the server uses a drafter instead of extracting."""


def _scaled_limit(given: int | None, block: int) -> int:
    """Return a `max_model_len` of a few cache blocks, to replace the user's value `given`.

    It has the same remainder modulo the block size `block`, so that the last block is equally full.
    A value that is already small is kept.
    """
    few_blocks = max(64, 3 * block)
    if not given or given < 0:
        return few_blocks
    return given if given <= few_blocks + block else few_blocks + given % block


def _scaled_budget(given: dict[str, Any], limit: int, chunked: bool) -> int:
    """Return a `max_num_batched_tokens` to go with `limit`, the scaled-down `max_model_len`.

    The result is below `limit`, so that prompts are split, only if the real server can split
    prompts. `given` holds the user's arguments, and `chunked` is whether chunked prefill is on.
    Raise WillNotStartError if vLLM would refuse the user's own limits.
    """
    budget, real_limit = given.get("max_num_batched_tokens"), given.get("max_model_len")
    if budget and real_limit and real_limit > 0:
        if budget < real_limit and not chunked:
            raise WillNotStartError(
                f"--max-num-batched-tokens is {budget}, less than --max-model-len {real_limit}; "
                "vLLM refuses that without chunked prefill."
            )
        ratio = min(max(budget / real_limit, 0.4), 4)
        return max(math.ceil(limit * ratio), 2 * _MAX_SEQUENCES)
    # With chunked prefill, even a short prompt is split when it joins a nearly full batch.
    return limit * 3 // 4 if chunked else 2 * limit


def graph_sizes(given: dict[str, Any], budget: int) -> list[int]:
    """Return the CUDA graph capture sizes from the user's arguments `given`, or vLLM's defaults.

    A size above `budget`, the test's `max_num_batched_tokens`, is lowered to `budget` and not
    dropped. The test's largest batches are then still padded and run in a CUDA graph.
    """
    config = given.get("compilation_config") or {}
    sizes = given.get("cudagraph_capture_sizes") or config.get("cudagraph_capture_sizes")
    largest = given.get("max_cudagraph_capture_size") or config.get("max_cudagraph_capture_size")
    if not sizes:
        largest = largest or min(2 * 2 * given.get("max_num_seqs", 256), 512)
        defaults = (1, 2, 4, *range(8, 256, 8), *range(256, min(largest, MAX_MODEL_LEN) + 1, 16))
        sizes = [size for size in defaults if size <= largest]
    return sorted({min(size, budget) for size in sizes})


def _scaled_graphs(given: dict[str, Any], budget: int) -> dict[str, Any]:
    config = given.get("compilation_config") or {}
    scaled = {key: config[key] for key in ("mode", "cudagraph_mode") if config.get(key) is not None}
    return scaled | {"cudagraph_capture_sizes": graph_sizes(given, budget)}


def _layers(given: dict[str, Any], depth: int | None, plan: Plan) -> list[int]:
    """Return the layer ids to test: at most 24 of the user's, or defaults if none were given.

    `depth` is the real model's number of layers. Any difference from the user's ids is noted in
    `plan.notes`.
    """
    if not (ids := layers.given_ids(given, depth)):
        plan.notes.append(
            "The command does not extract hidden states, so the test adds extraction of three "
            "intermediate layers. The answer is for your other arguments together with extraction."
        )
        return [2, 5, 10] if (depth or 11) > 10 else [*range(1, depth or 0)][:3]
    if len(ids) > layers.MAX_IDS:
        plan.notes.append(f"Only {layers.MAX_IDS} of the {len(ids)} layer ids were tested.")
    return layers.limit_ids(ids)


def _parallelism(given: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Return settings with two ranks for each kind of parallelism that the user enabled.

    At most four ranks can run, so a third kind is added to `plan.not_run`.
    """
    wanted = [name for name in PARALLEL_SIZES if given.get(name, 1) > 1]
    # Test pipeline parallelism in preference, because vLLM may refuse it and the user must know.
    wanted.sort(key=lambda name: "pipeline" not in name)
    scaled: dict[str, Any] = dict.fromkeys(wanted[:2], 2) | dict.fromkeys(wanted[2:], 1)
    plan.not_run += [
        f"{name.partition('_')[0]} parallelism ({flag_for(name)} {given[name]})"
        for name in wanted[2:]
    ]
    if given.get("enable_expert_parallel"):
        scaled["enable_expert_parallel"] = True
    if given.get("distributed_executor_backend") == "mp":
        scaled["distributed_executor_backend"] = "mp"
    return scaled


def _read_model_settings(given: dict[str, Any], plan: Plan) -> None:
    """Copy to `plan` the arguments from which the model's expected outputs are computed."""
    plan.model_settings = {name: given[name] for name in _MODEL_SETTINGS if name in given}
    plan.dtype = _DTYPE_ALIASES.get(given.get("dtype", ""), given.get("dtype"))
    if given.get("quantization") == "fp8":
        plan.model_settings["quantization"] = "fp8"


def _extracting(given: dict[str, Any], depth: int | None, plan: Plan) -> dict[str, Any]:
    """Set the plan's layer ids, for a server that extracts hidden states.

    Return the `layers` field for `Case`, with the ids mapped from a model of `depth` layers onto
    the test model.
    """
    connectors, has_method = plan.connectors, bool(given.get("speculative_config"))
    has_connector = "kv_connector" in (given.get("kv_transfer_config") or {})
    if connectors.untestable:
        raise NoVerdictError(
            f"ehs-repro cannot run {connectors.untestable}, or read what it saves. If it saves "
            "hidden states, pass it with --connector and a reader. To check the other arguments, "
            "leave --kv-transfer-config out."
        )
    if has_method and has_connector and not connectors.saves_states:
        raise SavesNothingError(
            "The server saves no hidden states, because --kv-transfer-config names a connector "
            "that only offloads. Put it in a MultiConnector, beside the extraction connector."
        )
    if has_method and not (has_connector or connectors.saving):
        plan.not_run.append("a server without --kv-transfer-config, which would save nothing")
    plan.ids = _layers(given, depth, plan)
    return {"layers": layers.mapped(plan.ids, depth, _STAMPED_DEPTH)}


def _drafting(speculation: drafter.Speculation, plan: Plan) -> dict[str, Any]:
    """Return the `drafts` field for `Case`, for a server that runs speculative decoding."""
    plan.not_run += filter(None, [plan.connectors.untestable])
    return {"drafts": speculation.stamped_drafts}


def _require_extraction_method(given: dict[str, Any], plan: Plan) -> None:
    """Raise SavesNothingError if the connector saves hidden states, but nothing extracts them."""
    if plan.connectors.saves_states and (plan.speculation or not given.get("speculative_config")):
        raise SavesNothingError(
            "The server saves no hidden states, because --kv-transfer-config names a connector for "
            "them, but --speculative-config does not select the method extract_hidden_states."
        )


def plan_for(
    given: dict[str, Any],
    connector: Connector | None = None,
    depth: int | None = None,
    default_block_size: int = BLOCK_SIZE,
) -> Plan:
    """Scale the parsed `vllm serve` arguments `given` down to small test cases.

    The cases keep the user's scheduling, caching and CUDA graph options, but have small length,
    batch and cache limits. The plan also lists what cannot be run. `connector`
    is the KV connector from --connector, and `depth` is the real model's layer count.
    `default_block_size` is vLLM's default for --block-size.
    """
    connectors = plan_connectors(given.get("kv_transfer_config") or {}, connector)
    plan = Plan([], given, connectors, speculation=drafter.speculation_in(given))
    _require_extraction_method(given, plan)
    block = given.get("block_size") or default_block_size
    limit = _scaled_limit(given.get("max_model_len"), block)
    chunked = given.get("enable_chunked_prefill", True)
    budget = _scaled_budget(given, limit, chunked)
    engine = {name: given[name] for name in _KEPT if name in given} | {
        "block_size": block,
        "max_model_len": limit,
        "max_num_batched_tokens": budget,
        "max_num_seqs": min(given.get("max_num_seqs", _MAX_SEQUENCES), _MAX_SEQUENCES),
        "enable_chunked_prefill": chunked,
    }
    if threshold := given.get("long_prefill_token_threshold"):
        engine["long_prefill_token_threshold"] = min(threshold, limit // 2)
    if not given.get("enforce_eager"):
        engine["compilation_config"] = _scaled_graphs(given, budget)
    plan.parallelism = _parallelism(given, plan)
    if size := given.get("kv_offloading_size"):
        plan.offloading = {"kv_offloading_size": min(size, _OFFLOADED_GIB)}
    speculation = plan.speculation
    fields = _drafting(speculation, plan) if speculation else _extracting(given, depth, plan)
    lookahead = plan.speculation.tokens if plan.speculation else 0
    for blocks in (math.ceil((limit + lookahead) / block) + 2, 32):
        fields |= {"engine": engine | {"num_gpu_blocks_override": blocks}}
        plan.cases.append(
            validate(fields | {"requests": [{"prompt_len": 1}]}, "the scaled arguments")
        )
    _read_model_settings(given, plan)
    return plan
