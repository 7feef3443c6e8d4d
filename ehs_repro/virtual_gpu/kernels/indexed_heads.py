"""MiniMax-M3's fused kernel for QK norm, rotary embedding and cache writes.

It writes the KV cache and the key cache of the indexer, which chooses keys for sparse attention.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import NoStandInError
from .cache import store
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
