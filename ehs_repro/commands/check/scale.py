"""Keeps what affects scheduling, padding and saving, at sizes that a CPU gets through."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...cases import BLOCK_SIZE, Case
from ...catalog.loading import validate
from ...errors import InputError
from ...protocol import Connector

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
    # The cache is tried both nearly full and roomy, whatever its real size.
    "num_gpu_blocks_override",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
)
_IRRELEVANT = (
    "model",
    "served_model_name",
    "seed",
    "revision",
    "download_dir",
    "load_format",
    "trust_remote_code",
    "disable_log_stats",
    "skip_tokenizer_init",
    "tokenizer",
    "tokenizer_mode",
    "hf_token",
)
_NAMES = {
    "tensor_parallel_size": "tensor parallelism",
    "pipeline_parallel_size": "pipeline parallelism",
    "data_parallel_size": "data parallelism",
    "quantization": "quantization",
}
_BUILT_IN_CONNECTOR = "ExampleHiddenStatesConnector"
_MOST_SEQUENCES = 8


@dataclass
class Plan:
    cases: list[Case]
    connector: Connector | None = None
    changes: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)


def _flag(name: str) -> str:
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
            raise InputError(
                f"--max-num-batched-tokens is {budget}, less than --max-model-len {real_limit}; "
                "vLLM refuses that without chunked prefill."
            )
        ratio = min(max(budget / real_limit, 0.4), 4)
        return max(math.ceil(limit * ratio), 2 * _MOST_SEQUENCES)
    # A short prompt is split too, whenever it arrives in a batch that is nearly full.
    return limit * 3 // 4 if chunked else 2 * limit


def _scaled_graphs(given: dict[str, Any], budget: int) -> dict[str, Any]:
    """Small sizes stay. Larger ones become the token budget, so big batches are padded too."""
    config = given.get("compilation_config") or {}
    scaled = {key: config[key] for key in ("mode", "cudagraph_mode") if config.get(key) is not None}
    sizes = given.get("cudagraph_capture_sizes") or config.get("cudagraph_capture_sizes")
    most = given.get("max_cudagraph_capture_size") or config.get("max_cudagraph_capture_size")
    if not sizes:
        most = most or min(2 * 2 * given.get("max_num_seqs", 256), 512)
        sizes = [size for size in (1, 2, 4, *range(8, 513, 8)) if size <= most]
    return scaled | {"cudagraph_capture_sizes": sorted({min(size, budget) for size in sizes})}


def _layers(given: dict[str, Any], plan: Plan) -> list[int]:
    speculation = given.get("speculative_config") or {}
    if (method := speculation.get("method", "extract_hidden_states")) != "extract_hidden_states":
        raise InputError(f"The speculative method is {method}; check tests extract_hidden_states.")
    config = speculation.get("draft_model_config", {}).get("hf_config", {})
    ids = config.get("eagle_aux_hidden_state_layer_ids")
    if not ids:
        plan.changes.append(
            "No layer ids were given, so extraction of layers 2, 5 and 10 was added."
        )
        return [2, 5, 10]
    if len(set(ids)) < len(ids) or min(ids) < 0:
        raise InputError(f"The layer ids {ids} repeat or are negative, which saves wrong columns.")
    if len(ids) > 24:
        plan.changes.append(f"Only the first 24 of the {len(ids)} layer ids are used.")
        ids = ids[:24]
    # Their order is kept, and so is id 0. Whether the highest is in range needs the model.
    ranked = sorted(ids)
    return ids if max(ids) <= 24 else [ranked.index(i) + (ranked[0] > 0) for i in ids]


def _connector(given: dict[str, Any], chosen: Connector | None, plan: Plan) -> None:
    transfer = given.get("kv_transfer_config") or {}
    name = transfer.get("kv_connector", _BUILT_IN_CONNECTOR)
    extra = dict(transfer.get("kv_connector_extra_config", {}))
    extra.pop("shared_storage_path", None)  # Nothing may be written among the user's data.
    if chosen:
        plan.connector = chosen.model_copy(update={"extra_config": extra | chosen.extra_config})
    elif name != _BUILT_IN_CONNECTOR:
        plan.not_exercised.append(f"the connector {name} (name it with --connector)")
    elif extra:
        plan.not_exercised.append(f"the connector's settings {', '.join(extra)}")


def plan_for(given: dict[str, Any], connector: Connector | None = None) -> Plan:
    plan = Plan([])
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
    layers = _layers(given, plan)
    _connector(given, connector, plan)
    for blocks in (math.ceil(limit / block) + 2, 32):
        sized = engine | {"num_gpu_blocks_override": blocks}
        fields = {"layers": layers, "engine": sized, "requests": [{"prompt_len": 1}]}
        plan.cases.append(validate(fields, "the scaled arguments"))
    plan.changes.append(
        f"Scaled to --max-model-len {limit} --max-num-batched-tokens {budget} "
        f"--max-num-seqs {engine['max_num_seqs']}, with the stamped model."
    )
    plan.not_exercised += [
        f"{_NAMES[name]} ({_flag(name)} {value})" if name in _NAMES else _flag(name)
        for name, value in given.items()
        if name not in (*_KEPT, *_SCALED, *_IRRELEVANT)
    ]
    plan.not_exercised.append("the model's own layers, attention and compiled kernels")
    return plan
