"""Validation of a case's `[engine]` table, which holds keyword arguments for `vllm.LLM`."""

from pydantic import JsonValue

from .tables import MAX_BLOCKS, MAX_CACHE_BYTES, MAX_MODEL_LEN, MAX_RANKS, MAX_SEQUENCES

# The harness sets these arguments of vllm.LLM. Each value is the case key or flag to use instead.
_RESERVED = {
    "model": "model",
    "tokenizer": "model",
    "dtype": "the case's dtype key",
    "load_format": "model",
    "speculative_config": "layers or drafts",
    "kv_transfer_config": "--connector",
}
AUTO = "auto"
"""The value of `block_size` that leaves the choice to vLLM."""
PARALLEL_SIZES = ("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size")
_ENGINE_LIMITS = {
    "max_model_len": MAX_MODEL_LEN,
    "max_num_batched_tokens": MAX_MODEL_LEN,
    "max_num_seqs": MAX_SEQUENCES,
    "block_size": 1024,
    "num_gpu_blocks_override": MAX_BLOCKS,
    "kv_cache_memory_bytes": MAX_CACHE_BYTES,
    **dict.fromkeys(PARALLEL_SIZES, MAX_RANKS),
}
# For each engine argument: the values that the harness supports, and a name for the feature.
UNSUPPORTED_PARALLELISM: dict[str, tuple[tuple[object, ...], str]] = {
    "decode_context_parallel_size": ((1,), "decode context parallelism"),
    "prefill_context_parallel_size": ((1,), "prefill context parallelism"),
    "distributed_executor_backend": (("mp", "uni"), "a custom or external executor"),
    "data_parallel_backend": (("mp",), "data parallelism on Ray"),
    "all2all_backend": (("allgather_reducescatter",), "a non-default all-to-all backend"),
    "enable_eplb": ((False,), "expert-parallel load balancing"),
    "enable_elastic_ep": ((False,), "elastic expert parallelism"),
    "enable_dbo": ((False,), "dual-batch overlap"),
    "nnodes": ((1,), "multi-node serving"),
}
SWITCHES = ("enforce_eager", "enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")


def check_engine(engine: dict[str, JsonValue]) -> None:
    """Raise ValueError for a key that is reserved, out of range, mistyped or unsupported."""
    for key, value in engine.items():
        if key in _RESERVED:
            raise ValueError(f"engine.{key} is set by the harness; use {_RESERVED[key]} instead")
        limit = _ENGINE_LIMITS.get(key)
        if (
            limit
            and (key, value) != ("block_size", AUTO)
            and not (type(value) is int and 1 <= value <= limit)
        ):
            raise ValueError(
                f"engine.{key} is {value!r}, but must be a whole number from 1 to {limit}"
            )
        if key in SWITCHES and not isinstance(value, bool):
            raise ValueError(f"engine.{key} is {value!r}, but must be true or false")
        off, name = UNSUPPORTED_PARALLELISM.get(key, ((value,), ""))
        if name and value not in off:
            raise ValueError(f"engine.{key} is {value!r}, but ehs-repro does not support {name}")


def is_quantized_cache(kv_cache_dtype: object) -> bool:
    """Return True if this value of `kv_cache_dtype` stores fewer than 16 bits for each element."""
    return kv_cache_dtype not in (None, "", AUTO, "float16", "bfloat16")
