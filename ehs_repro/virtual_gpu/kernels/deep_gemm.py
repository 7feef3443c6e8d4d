"""CPU implementations of the DeepGEMM functions that score keys for a sparse-attention indexer.

The indexer is the part of DeepSeek's sparse attention that chooses which keys a query attends to. A
key's score is the weighted sum over the heads of `relu(query @ key)`.
"""

from typing import Any

import torch
from torch import Tensor

from ..cuda import device
from ..cuda.launches import as_kernel, launch_on_host
from ..errors import NoStandInError
from .attention import paged_rows
from .fp4 import scale_blocks
from .fp8 import from_ue8m0
from .indexer import indexer_parts

_ROW_ALIGNMENT = 1024
"""Each row of logits starts at a multiple of this many bytes. DeepSelect's top-k requires that."""


def _scaled(values: Tensor, scales: Tensor | None) -> Tensor:
    """Return fp8 vectors in float32. Each has one float32 scale, or four packed UE8M0 scales."""
    if scales is None:
        return values.float()
    scales = scales.reshape(*values.shape[:-1], 1)
    factors = from_ue8m0(scales) if scales.dtype == torch.int32 else scales
    return scale_blocks(values.float(), factors)


def _scores(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    return weights.float() @ (q @ keys.T).relu()


def _new_logits(q: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate the logits for the queries `q`, which must be in fp8."""
    if q.dtype != torch.float8_e4m3fn:
        raise NoStandInError.naming("DeepGEMM's indexer scores in MXFP4")
    padding = -width % (_ROW_ALIGNMENT // dtype.itemsize)
    return q.new_empty((rows, width + padding), dtype=dtype)[:, :width]


@as_kernel
def fp8_fp4_mqa_logits(
    q: Any,
    kv: Any,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    **unused: Any,
) -> Tensor:
    """Return the sparse-attention indexer's score for each query and each key in the query's range.

    Query i scores the keys from `cu_seq_len_k_start[i]` to `cu_seq_len_k_end[i]`. `q` and `kv` are
    (values, scales) pairs, and `weights` weights each query's heads. If `max_seqlen_k` is set, the
    result has that many columns, and each row's scores begin at column 0.
    """

    def mqa_logits(out: Tensor, q: Tensor, q_scales: Any, keys: Tensor, *rest: Tensor) -> None:
        scales, *per_query = rest
        queries, keys = _scaled(q, q_scales), _scaled(keys.view(q.dtype), scales)
        for row, (weights, start, end) in enumerate(zip(*per_query, strict=False)):
            seen = slice(start, end)
            columns = slice(end - start) if max_seqlen_k else seen
            out[row, columns] = _scores(queries[row], keys[seen], weights)

    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    out = _new_logits(q[0], len(ranges[0]), max_seqlen_k or len(kv[0]), logits_dtype)
    launch_on_host(mqa_logits, out, *q, *kv, weights, *ranges, costly=True)
    return out


@as_kernel
def fp8_fp4_paged_mqa_logits(
    q: Any,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    **unused: Any,
) -> Tensor:
    """Return the sparse-attention indexer's scores for keys in a paged cache, one row per query.

    Each query scores the first `context_lens` keys of its sequence, and `weights` weights its
    heads. The keys' scales are packed UE8M0 if the queries have scales, and float32 otherwise.
    `schedule_meta` is ignored.
    """

    def paged_mqa_logits(out: Tensor, q: Tensor, q_scales: Any, *rest: Tensor) -> None:
        cache, weights, lengths, table = rest
        queries = _scaled(q, q_scales).flatten(0, 1)
        scale_dtype = torch.float32 if q_scales is None else torch.int32
        for row, end in enumerate(lengths.flatten().tolist()):
            blocks = table[row // q.shape[1]]
            keys, scales = (paged_rows(part, blocks, 0, end) for part in indexer_parts(cache))
            keys = _scaled(keys.view(q.dtype), scales.view(scale_dtype))
            out[row, :end] = _scores(queries[row], keys, weights[row])

    out = _new_logits(q[0], context_lens.numel(), max_context_len, logits_dtype)
    launch_on_host(
        paged_mqa_logits, out, *q, kv_cache, weights, context_lens, block_table, costly=True
    )
    return out


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return zeros. The real metadata only schedules the GPU's work, and affects no result."""
    return context_lens.new_zeros((num_sms + 1, 2))


def get_num_sms() -> int:
    return device.PROPERTIES.multi_processor_count


FUNCTIONS: dict[str, Any] = {
    "fp8_fp4_mqa_logits": fp8_fp4_mqa_logits,
    "fp8_fp4_paged_mqa_logits": fp8_fp4_paged_mqa_logits,
    "get_paged_mqa_logits_metadata": get_paged_mqa_logits_metadata,
    "get_num_sms": get_num_sms,
}
"""The functions that `deep_gemm` has on every GPU model, even where its matmuls are off."""
