"""Keeps what affects scheduling, padding and saving, at sizes that a CPU gets through."""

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
    # These choose the model's config.
    "model",
    "revision",
    "hf_config_path",
    "hf_token",
)
# These go to the user's model alone.
_OF_THE_MODEL = ("model_impl", "language_model_only", "attention_backend", "swa_bounded_replay")
_IRRELEVANT = (
    # The cache is tried both nearly full and roomy, whatever its real size.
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
_READ_OF_A_TABLE = {
    "compilation_config": (
        "mode",
        "cudagraph_mode",
        "cudagraph_capture_sizes",
        "max_cudagraph_capture_size",
    ),
    "speculative_config": ("method", "draft_model_config"),
    # vLLM makes up the engine's id.
    "kv_transfer_config": (
        "kv_connector",
        "kv_connector_module_path",
        "kv_connector_extra_config",
        "engine_id",
    ),
}
_BUILT_IN_CONNECTOR = "ExampleHiddenStatesConnector"
_MOST_SEQUENCES = 8
_STAMPED_DEPTH = 24


@dataclass
class Plan:
    cases: list[Case]
    connector: Connector | None = None
    changes: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """As the real model numbers them."""
    parallelism: dict[str, Any] = field(default_factory=dict)
    of_the_model: dict[str, Any] = field(default_factory=dict)
    speculation: drafter.Speculation | None = None
    """If it drafts, and so does not extract."""


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def _scaled_limit(given: int | None, block: int) -> int:
    """A few blocks, and as far past a block's end as the real limit is."""
    few_blocks = max(64, 3 * block)
    if not given or given < 0:
        return few_blocks
    return given if given <= few_blocks + block else few_blocks + given % block


def _scaled_budget(given: dict[str, Any], limit: int, chunked: bool) -> int:
    """Below the limit, so that prompts are split, only if real prompts can be."""
    budget, real_limit = given.get("max_num_batched_tokens"), given.get("max_model_len")
    if budget and real_limit and real_limit > 0:
        if budget < real_limit and not chunked:
            raise WillNotStartError(
                f"--max-num-batched-tokens is {budget}, less than --max-model-len {real_limit}; "
                "vLLM refuses that without chunked prefill."
            )
        ratio = min(max(budget / real_limit, 0.4), 4)
        return max(math.ceil(limit * ratio), 2 * _MOST_SEQUENCES)
    # A short prompt is split too, whenever it arrives in a batch that is nearly full.
    return limit * 3 // 4 if chunked else 2 * limit


def graph_sizes(given: dict[str, Any], budget: int) -> list[int]:
    """Those past the token budget become the budget, so that big batches are padded too."""
    config = given.get("compilation_config") or {}
    sizes = given.get("cudagraph_capture_sizes") or config.get("cudagraph_capture_sizes")
    most = given.get("max_cudagraph_capture_size") or config.get("max_cudagraph_capture_size")
    if not sizes:
        most = most or min(2 * 2 * given.get("max_num_seqs", 256), 512)
        usual = (1, 2, 4, *range(8, 256, 8), *range(256, min(most, MAX_MODEL_LEN) + 1, 16))
        sizes = [size for size in usual if size <= most]
    return sorted({min(size, budget) for size in sizes})


def _scaled_graphs(given: dict[str, Any], budget: int) -> dict[str, Any]:
    config = given.get("compilation_config") or {}
    scaled = {key: config[key] for key in ("mode", "cudagraph_mode") if config.get(key) is not None}
    return scaled | {"cudagraph_capture_sizes": graph_sizes(given, budget)}


def _layers(given: dict[str, Any], depth: int | None, plan: Plan) -> list[int]:
    if not (ids := layers.given_ids(given, depth)):
        plan.changes.append(
            "No layer ids were given, so extraction of three inner layers was added."
        )
        return [2, 5, 10] if (depth or 11) > 10 else [*range(1, depth or 0)][:3]
    if len(ids) > layers.MOST_IDS:
        plan.changes.append(f"Only {layers.MOST_IDS} of the {len(ids)} layer ids are used.")
    return layers.thinned(ids)


def _parallelism(given: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Two ranks of each kind, as far as the ranks go."""
    for name, (off, kind) in UNSUPPORTED_PARALLELISM.items():
        if given.get(name, off[0]) not in off:
            plan.not_exercised.append(f"{kind} ({flag_for(name)} {given[name]})")
    wanted = [name for name in PARALLEL_SIZES if given.get(name, 1) > 1]
    # Stages first: vLLM may refuse them, and the user has to know.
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


def _dropped(given: dict[str, Any], plan: Plan) -> None:
    known = (*_KEPT, *_SCALED, *PARALLEL_SIZES, *UNSUPPORTED_PARALLELISM, "enable_expert_parallel")
    for name, value in given.items():
        if name in _IRRELEVANT:
            plan.without_effect.append(flag_for(name))
        elif name in _OF_THE_MODEL or (name, value) == ("quantization", "fp8"):
            plan.of_the_model[name] = value
        elif name == "quantization":
            plan.not_exercised.append(f"quantization (--quantization {value})")
        elif name not in known:
            plan.not_exercised.append(flag_for(name))
        elif name in _READ_OF_A_TABLE:
            drafts = plan.speculation and name == "speculative_config"
            read = ("method", *drafter.READ) if drafts else _READ_OF_A_TABLE[name]
            unread = (key for key in value or {} if key not in read)
            same = {"kv_role": "kv_producer", "num_speculative_tokens": 1}
            plan.not_exercised += [
                f"{flag_for(name)} {key}" for key in unread if value[key] != same.get(key)
            ]


def _connector(given: dict[str, Any], chosen: Connector | None, plan: Plan) -> None:
    transfer = given.get("kv_transfer_config") or {}
    name = transfer.get("kv_connector", _BUILT_IN_CONNECTOR)
    extra = dict(transfer.get("kv_connector_extra_config", {}))
    extra.pop("shared_storage_path", None)  # Nothing may be written among the user's data.
    if "kv_connector" not in transfer:
        plan.changes.append(
            "No connector is configured, so this server would save nothing. "
            f"{chosen.name if chosen else _BUILT_IN_CONNECTOR} was added."
        )
    if chosen:
        plan.connector = chosen.changed(extra_config=extra | chosen.extra_config)
    elif name != _BUILT_IN_CONNECTOR:
        plan.not_exercised.append(f"the connector {name} (name it with --connector)")
    elif extra:
        plan.not_exercised.append(f"the connector's settings {', '.join(extra)}")


def _extracting(
    given: dict[str, Any], connector: Connector | None, depth: int | None, plan: Plan
) -> dict[str, Any]:
    plan.ids = _layers(given, depth, plan)
    _connector(given, connector, plan)
    return {"layers": layers.mapped(plan.ids, depth, _STAMPED_DEPTH)}


def _drafting(given: dict[str, Any], plan: Plan) -> dict[str, Any]:
    speculation = plan.speculation
    assert speculation
    if given.get("kv_transfer_config"):
        plan.not_exercised.append("the connector")
    if speculation.tokens != speculation.given.get("num_speculative_tokens"):
        plan.changes.append(f"It drafts {speculation.tokens} tokens a round.")
    return {"drafts": speculation.for_the_stamped_model}


def plan_for(
    given: dict[str, Any], connector: Connector | None = None, depth: int | None = None
) -> Plan:
    plan = Plan([], speculation=drafter.speculation_in(given))
    block = given.get("block_size") or BLOCK_SIZE
    limit = _scaled_limit(given.get("max_model_len"), block)
    chunked = given.get("enable_chunked_prefill", True)
    budget = _scaled_budget(given, limit, chunked)
    engine = {name: given[name] for name in _KEPT if name in given} | {
        "block_size": block,
        "max_model_len": limit,
        "max_num_batched_tokens": budget,
        "max_num_seqs": min(given.get("max_num_seqs", _MOST_SEQUENCES), _MOST_SEQUENCES),
        "enable_chunked_prefill": chunked,
    }
    if threshold := given.get("long_prefill_token_threshold"):
        engine["long_prefill_token_threshold"] = min(threshold, limit // 2)
    if not given.get("enforce_eager"):
        engine["compilation_config"] = _scaled_graphs(given, budget)
    plan.parallelism = _parallelism(given, plan)
    fields = (
        _drafting(given, plan) if plan.speculation else _extracting(given, connector, depth, plan)
    )
    lookahead = plan.speculation.tokens if plan.speculation else 0
    for blocks in (math.ceil((limit + lookahead) / block) + 2, 32):
        fields |= {"engine": engine | {"num_gpu_blocks_override": blocks}}
        plan.cases.append(
            validate(fields | {"requests": [{"prompt_len": 1}]}, "the scaled arguments")
        )
    plan.changes.append(
        f"Scaled to --max-model-len {limit} --max-num-batched-tokens {budget} "
        f"--max-num-seqs {engine['max_num_seqs']}."
    )
    _dropped(given, plan)
    return plan
