"""MiniMax-M3's and Muse Spark's fused kernels for QK norm, rotary embedding and cache writes.

MiniMax-M3's also writes the key cache of the indexer, which chooses keys for sparse attention.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import NoStandInError
from .cache import store, to_fp8
from .norms import normalised
from .registry import kernel
from .rotary import rotate

_HEAD_SIZE = 128


@kernel("_C::fused_minimax_m3_qknorm_rope_kv_insert")
def _prepare_heads(*arguments: Any) -> None:
    """Normalize and rotate the queries and keys, and write the keys and values to the caches.

    `arguments` follow the operator's schema. Each row of the `qkv` argument holds the query, key
    and value heads. In a sparse-attention layer, the query heads and the single key head of the
    indexer, which chooses the keys to attend to, follow them.
    """
    schema = torch.ops._C.fused_minimax_m3_qknorm_rope_kv_insert.default._schema
    named = {each.name: each.default_value for each in schema.arguments}
    given = SimpleNamespace(**named | dict(zip(named, arguments, strict=False)))
    if getattr(given, "q_fp8_out", None) is not None or given.kv_cache_dtype != "auto":
        raise NoStandInError.naming("MiniMax-M3's fused QK norm and cache write in fp8 or NVFP4")

    def prepare(heads: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        wide = normalised(heads, 1 + weight.float(), given.eps)
        rotate(given.positions, wide, None, _HEAD_SIZE, given.cos_sin_cache, True)
        return (heads if out is None else out.view(heads.shape)).copy_(wide)

    counts = [given.num_heads, given.num_kv_heads, given.num_kv_heads]
    heads = given.qkv.unflatten(1, (-1, _HEAD_SIZE))
    queries, keys, values, indexers = heads.split([*counts, heads.shape[1] - sum(counts)], dim=1)
    prepare(queries, given.q_norm_weight, given.q_out)
    prepare(keys, given.k_norm_weight)
    if given.kv_cache is not None:
        rows = torch.cat([keys, values], dim=-1)
        store(given.kv_cache.transpose(1, 2), rows, given.slot_mapping, "auto", rows)
    if given.num_index_heads and not getattr(given, "skip_index_branch", False):
        prepare(indexers[:, :-1], given.index_q_norm_weight, given.index_q_out)
        key = prepare(indexers[:, -1:], given.index_k_norm_weight)
        slots = given.slot_mapping if given.index_slot_mapping is None else given.index_slot_mapping
        if given.index_cache is not None:
            store(given.index_cache, key, slots, "auto", key)


@kernel("_C::fused_muse_spark_qknorm_rope_kv_insert")
def _prepare_muse_spark_heads(
    qkv: Tensor,
    positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    eps: float,
    cos_sin_cache: Tensor | None = None,
    rotary_dim: int = 0,
    slot_mapping: Any = None,
    kv_cache: Tensor | None = None,
    block_size: int = 0,
    kv_cache_dtype: str = "auto",
    k_scale: Any = None,
    v_scale: Any = None,
    q_fp8_out: Tensor | None = None,
    q_scale: Any = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
) -> None:
    """Normalize and rotate the queries and keys in place, and write the KV cache if one is given.

    With `q_fp8_out`, the queries go there instead, and those in `qkv` stay as they were.
    """

    def prepared(heads: Tensor, weight: Tensor | None) -> Tensor:
        wide = normalised(heads, weight, eps)
        if cos_sin_cache is not None:
            rotate(positions[: len(qkv)], wide, None, head_dim, cos_sin_cache, False)
        return wide.to(qkv.dtype)

    counts = [num_heads, num_kv_heads, num_kv_heads]
    heads = qkv[:, : sum(counts) * head_dim].unflatten(1, (-1, head_dim))
    queries, keys, values = heads.split(counts, dim=1)
    if q_fp8_out is None:
        queries.copy_(prepared(queries, q_weight))
    else:
        scaled = prepared(queries, q_weight).float() / q_scale
        q_fp8_out.copy_(to_fp8(scaled, q_fp8_out.dtype).view(q_fp8_out.shape))
    keys.copy_(prepared(keys, k_weight))
    if kv_cache is not None and kv_cache.numel():
        halves = kv_cache.transpose(1, 2).chunk(2, -1)
        for cache, rows, scale in zip(halves, (keys, values), (k_scale, v_scale), strict=True):
            store(cache, rows, slot_mapping[: len(qkv)], kv_cache_dtype, scale)
