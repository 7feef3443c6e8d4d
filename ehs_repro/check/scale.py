"""Scales the user's `vllm serve` arguments down to sizes that run quickly on a CPU.

The settings that affect scheduling, padding and saving are kept. Other arguments are listed in the
report, as not exercised or as having no effect.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from ..cases import BLOCK_SIZE, MAX_MODEL_LEN, PARALLEL_SIZES, UNSUPPORTED_PARALLELISM, Case
from ..catalog.validation import validate
from ..errors import WillNotStartError
from ..formats.protocol import Connector
from . import drafter, layers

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
_SCALED = (
    "block_size",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "enable_chunked_prefill",
    "long_prefill_token_threshold",
    "compilation_config",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "speculative_config",
    "kv_transfer_config",
    # These arguments select the model's config.json.
    "model",
    "revision",
    "hf_config_path",
    "hf_token",
)
# These arguments apply only to the user's architecture, not to the built-in test model.
_MODEL_SETTINGS = ("model_impl", "language_model_only", "attention_backend", "swa_bounded_replay")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_IRRELEVANT = (
    # The real cache size is ignored: both a nearly full cache and a large one are tested.
    "num_gpu_blocks_override",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "served_model_name",
    "seed",
    "download_dir",
    "load_format",
    "trust_remote_code",
    "disable_log_stats",
    "skip_tokenizer_init",
    "tokenizer",
    "tokenizer_mode",
)
_NESTED_KEYS_READ = {
    "compilation_config": (
        "mode",
        "cudagraph_mode",
        "cudagraph_capture_sizes",
        "max_cudagraph_capture_size",
    ),
    "speculative_config": ("method", "draft_model_config"),
    # vLLM generates `engine_id` itself, so that key is not reported as untested.
    "kv_transfer_config": (
        "kv_connector",
        "kv_connector_module_path",
        "kv_connector_extra_config",
        "engine_id",
    ),
}
_BUILT_IN_CONNECTOR = "ExampleHiddenStatesConnector"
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
    connector: Connector | None = None
    changes: list[str] = field(default_factory=list)
    """Sentences that say how the test differs from the user's server."""
    not_exercised: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """The layer ids to test, as the user gave them, before they are mapped onto a smaller model."""
    parallelism: dict[str, Any] = field(default_factory=dict)
    model_settings: dict[str, Any] = field(default_factory=dict)
    """The engine settings, such as `model_impl`, for the user's model but not for test models."""
    dtype: Any = None
    """The value of --dtype, which applies to the user's model but not to test models."""
    speculation: drafter.Speculation | None = None
    """The speculative decoding settings, if the server uses a drafter instead of extracting."""


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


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
    `plan.changes`.
    """
    if not (ids := layers.given_ids(given, depth)):
        plan.changes.append(
            "No layer ids were given, so the test extracts three intermediate layers."
        )
        return [2, 5, 10] if (depth or 11) > 10 else [*range(1, depth or 0)][:3]
    if len(ids) > layers.MAX_IDS:
        plan.changes.append(f"Only {layers.MAX_IDS} of the {len(ids)} layer ids were tested.")
    return layers.limit_ids(ids)


def _parallelism(given: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Return settings with two ranks for each kind of parallelism that the user enabled.

    At most four ranks can run, so a third kind is added to `plan.not_exercised`. So are kinds that
    ehs-repro does not support, such as context parallelism.
    """
    for name, (off, kind) in UNSUPPORTED_PARALLELISM.items():
        if given.get(name, off[0]) not in off:
            plan.not_exercised.append(f"{kind} ({flag_for(name)} {given[name]})")
    wanted = [name for name in PARALLEL_SIZES if given.get(name, 1) > 1]
    # Test pipeline parallelism in preference, because vLLM may refuse it and the user must know.
    wanted.sort(key=lambda name: "pipeline" not in name)
    scaled: dict[str, Any] = dict.fromkeys(wanted[:2], 2)
    plan.not_exercised += [
        f"{name.partition('_')[0]} parallelism ({flag_for(name)} {given[name]})"
        for name in wanted[2:]
    ]
    if given.get("enable_expert_parallel"):
        scaled["enable_expert_parallel"] = True
    if given.get("distributed_executor_backend") == "mp":
        scaled["distributed_executor_backend"] = "mp"
    return scaled


def _sort_remaining_arguments(given: dict[str, Any], plan: Plan) -> None:
    """Add each of the user's arguments that the scaled-down cases do not use to a list in `plan`.

    An argument goes to `model_settings` if only the user's model needs it, to `without_effect` if
    it cannot affect the test, and otherwise to `not_exercised`, which the report shows as untested.
    """
    known = (*_KEPT, *_SCALED, *PARALLEL_SIZES, *UNSUPPORTED_PARALLELISM, "enable_expert_parallel")
    for name, value in given.items():
        if name in _IRRELEVANT:
            plan.without_effect.append(flag_for(name))
        elif name in _MODEL_SETTINGS or (name, value) == ("quantization", "fp8"):
            plan.model_settings[name] = value
        elif name == "dtype":
            plan.dtype = _DTYPE_ALIASES.get(value, value)
        elif name == "quantization":
            plan.not_exercised.append(f"quantization (--quantization {value})")
        elif name not in known:
            plan.not_exercised.append(flag_for(name))
        elif name in _NESTED_KEYS_READ:
            drafts = plan.speculation and name == "speculative_config"
            read = ("method", *drafter.KEYS_READ) if drafts else _NESTED_KEYS_READ[name]
            unread = (key for key in value or {} if key not in read)
            same = {"kv_role": "kv_producer", "num_speculative_tokens": 1}
            plan.not_exercised += [
                f"{flag_for(name)} {key}" for key in unread if value[key] != same.get(key)
            ]


def _connector(given: dict[str, Any], chosen: Connector | None, plan: Plan) -> None:
    """Set `plan.connector` to the KV connector to test, and note the settings that go untested.

    `chosen` is the connector from --connector. Without it, vLLM's ExampleHiddenStatesConnector is
    tested, whichever connector the arguments in `given` name.
    """
    transfer = given.get("kv_transfer_config") or {}
    name = transfer.get("kv_connector", _BUILT_IN_CONNECTOR)
    extra = dict(transfer.get("kv_connector_extra_config", {}))
    extra.pop("shared_storage_path", None)  # Never write into the user's data folder.
    if "kv_connector" not in transfer:
        plan.changes.append(
            "No connector is configured in --kv-transfer-config, so this server would save "
            f"nothing. The test uses {chosen.name if chosen else _BUILT_IN_CONNECTOR}."
        )
    if chosen:
        plan.connector = chosen.changed(extra_config=extra | chosen.extra_config)
    elif name != _BUILT_IN_CONNECTOR:
        plan.not_exercised.append(f"the connector {name} (pass it with --connector to test it)")
    elif extra:
        plan.not_exercised.append(f"the connector's settings {', '.join(extra)}")


def _extracting(
    given: dict[str, Any], connector: Connector | None, depth: int | None, plan: Plan
) -> dict[str, Any]:
    """Set the plan's layer ids and KV connector, for a server that extracts hidden states.

    Return the `layers` field for `Case`, with the ids mapped from a model of `depth` layers onto
    the test model.
    """
    plan.ids = _layers(given, depth, plan)
    _connector(given, connector, plan)
    return {"layers": layers.mapped(plan.ids, depth, _STAMPED_DEPTH)}


def _drafting(
    given: dict[str, Any], speculation: drafter.Speculation, plan: Plan
) -> dict[str, Any]:
    """Return the `drafts` field for `Case`, for a server that runs speculative decoding.

    Note in the plan if a KV connector goes untested, or if the number of draft tokens differs.
    """
    if given.get("kv_transfer_config"):
        plan.not_exercised.append("the connector in --kv-transfer-config")
    if speculation.tokens != speculation.given.get("num_speculative_tokens"):
        plan.changes.append(
            f"The test drafts {speculation.tokens} tokens per step, because "
            "num_speculative_tokens is either not given or too large to test."
        )
    return {"drafts": speculation.stamped_drafts}


def plan_for(
    given: dict[str, Any],
    connector: Connector | None = None,
    depth: int | None = None,
    default_block_size: int = BLOCK_SIZE,
) -> Plan:
    """Scale the parsed `vllm serve` arguments `given` down to small test cases.

    The cases keep the user's scheduling, caching and CUDA graph options, but have small length,
    batch and cache limits. The plan also lists what was changed and what goes untested. `connector`
    is the KV connector from --connector, and `depth` is the real model's layer count.
    `default_block_size` is vLLM's default for --block-size.
    """
    plan = Plan([], speculation=drafter.speculation_in(given))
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
    fields = (
        _drafting(given, plan.speculation, plan)
        if plan.speculation
        else _extracting(given, connector, depth, plan)
    )
    lookahead = plan.speculation.tokens if plan.speculation else 0
    for blocks in (math.ceil((limit + lookahead) / block) + 2, 32):
        fields |= {"engine": engine | {"num_gpu_blocks_override": blocks}}
        plan.cases.append(
            validate(fields | {"requests": [{"prompt_len": 1}]}, "the scaled arguments")
        )
    plan.changes.append(
        f"Scaled down to --max-model-len {limit} --max-num-batched-tokens {budget} "
        f"--max-num-seqs {engine['max_num_seqs']}."
    )
    _sort_remaining_arguments(given, plan)
    return plan
