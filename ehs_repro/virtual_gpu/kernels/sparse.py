"""Sparse attention kernels: the indexer's cache, its top-k key selection, and sparse FlashMLA.

The indexer is the small attention module that chooses which keys each query attends to. In both the
indexer's cache and the KV cache, a block holds the values of all its tokens first, followed by
their scales.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .attention import Scoring, attend, paged_rows
from .cache import store, to_fp8
from .norms import normalised
from .registry import binding, kernel
from .rotary import rotate

_FP8 = torch.float8_e4m3fn
# A DeepSeek V4 key has 448 fp8 elements, scaled in groups of 64, then 64 rotary ones in bfloat16.
_NOPE_SIZE, _ROPE_SIZE, _GROUP = 448, 64, 64
_ROW_BYTES, _SCALE_BYTES = _NOPE_SIZE + 2 * _ROPE_SIZE, 8


def _values_and_scales(
    cache: Tensor, size: int, value_bytes: int, scale_bytes: int
) -> tuple[Tensor, Tensor]:
    """Split a quantized cache into views of its values and scales, each [blocks, size, bytes].

    A block holds `size` tokens: first `value_bytes` for each token, then `scale_bytes` for each.
    """
    blocks = cache.view(torch.uint8).flatten(1)
    values, scales = blocks[:, : size * value_bytes], blocks[:, size * value_bytes :]
    return values.unflatten(1, (size, -1)), scales[:, : size * scale_bytes].unflatten(1, (size, -1))


def indexer_parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Split the sparse-attention indexer's key cache into byte views: fp8 keys, float32 scales."""
    return _values_and_scales(cache, cache.shape[1], cache.shape[-1] - 4, 4)


@kernel("_C_cache_ops::indexer_k_quant_and_cache")
def _store_indexer_keys(keys: Tensor, cache: Tensor, slots: Tensor, group: int, form: str) -> None:
    scales = keys.float().abs().amax(1, keepdim=True).clamp_min(1e-4) / torch.finfo(_FP8).max
    scales = scales.log2().ceil().exp2() if form == "ue8m0" else scales
    for part, rows in zip(indexer_parts(cache), (to_fp8(keys / scales, _FP8), scales), strict=True):
        store(part, rows.view(torch.uint8), slots, "auto", scales)


@kernel("_C_cache_ops::cp_gather_indexer_k_quant_cache")
def _gather_indexer_keys(
    cache: Tensor, keys: Tensor, scales: Tensor, table: Tensor, bounds: Tensor
) -> None:
    for sequence, (begin, end) in enumerate(itertools.pairwise(bounds.tolist())):
        for out, part in zip((keys, scales), indexer_parts(cache), strict=True):
            out.view(torch.uint8)[begin:end] = paged_rows(part, table[sequence], 0, end - begin)


def _write_top_k(logits: Tensor, starts: list[int], ends: list[int], out: Tensor) -> None:
    """Write the indices of each row's highest logits between its start and end to `out`.

    The indices are relative to the row's start. A row with too few logits is padded with -1.
    """
    for row, (start, end) in enumerate(zip(starts, ends, strict=False)):
        scores = logits[row, start : max(end, start)]
        best = scores.topk(min(len(scores), out.shape[1])).indices.sort().values
        out[row] = -1
        out[row, : len(best)] = best


@kernel("_C::top_k_per_row_prefill")
def _top_k_per_row_prefill(
    logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    _write_top_k(logits, starts[:rows].tolist(), ends.tolist(), out)


@kernel("_C::top_k_per_row_decode")
def _top_k_per_row_decode(
    logits: Tensor, each: int, lengths: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.arange(1 - each, 1)
    _write_top_k(logits, [0] * rows, ends.flatten().tolist(), out)


@kernel("_C::persistent_topk")
@kernel("_C::cooperative_topk")
def _top_k(logits: Tensor, lengths: Tensor, out: Tensor, *unused: Any) -> None:
    _write_top_k(logits, [0] * len(logits), lengths.flatten().tolist(), out)


def _insert(
    out: Tensor,
    q: Tensor,
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    epsilon: float | None,
    size: int,
) -> None:
    """Write DeepSeek V4's normalized, rotated queries to `out`, and its rotated fp8 key to `cache`.

    `angles` is the cos/sin cache for the rotary embedding, and `size` is the cache's block size.
    `epsilon` is that of the RMS norm, or None if the queries are already normalized.
    """
    queries = q.float() if epsilon is None else normalised(q, None, epsilon)
    key = key[:, None].float()
    rotate(positions, queries, key, q.shape[2], angles, False, _NOPE_SIZE)
    out.zero_()[:, : q.shape[1]] = queries
    plain, rotary = key[:, 0].to(q.dtype).split([_NOPE_SIZE, _ROPE_SIZE], dim=1)
    groups = plain.float().unflatten(1, (-1, _GROUP))
    powers = (groups.abs().amax(2).clamp_min(1e-4) / torch.finfo(_FP8).max).log2().ceil()
    quantized = to_fp8(groups / powers.exp2()[..., None], _FP8).flatten(1)
    values = torch.cat([quantized.view(torch.uint8), rotary.view(torch.uint8)], dim=1)
    scales = torch.nn.functional.pad(powers + 127, (0, 1))
    for part, rows in zip(
        _values_and_scales(cache, size, _ROW_BYTES, _SCALE_BYTES), (values, scales), strict=True
    ):
        store(part, rows, slots, "auto", scales)


@binding("_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert")
def _normalise_rotate_and_insert(
    q: Tensor,
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    padded_heads: int,
    epsilon: float,
    size: int,
    norms_queries: bool = True,
    *options: bool,
) -> Tensor:
    # Torch omits trailing arguments that have their default values, so these were set explicitly.
    if options:
        raise NoStandInError.naming("DeepSeek V4's fused cache write with non-default options")
    out = q.new_empty((len(q), padded_heads, q.shape[2]))
    launch_on_host(
        _insert,
        out,
        q,
        key,
        cache,
        slots,
        positions,
        angles,
        epsilon if norms_queries else None,
        size,
    )
    return out


@kernel("_C::fused_deepseek_v4_kv_rope_insert")
def _rotate_and_insert_keys(
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    size: int,
    *options: Any,
) -> None:
    if options:
        raise NoStandInError.naming("DeepSeek V4's fused cache write with non-default options")
    no_queries = key.new_empty((len(key), 0, key.shape[1]))
    _insert(no_queries, no_queries, key, cache, slots, positions, angles, None, size)


def _selected_indices(indices: Tensor, counts: Tensor | None, row: int, key_count: int) -> Tensor:
    """Return the indices of the keys that query `row` attends to in sparse attention.

    They are the first `counts[row]` entries of `indices[row]`, or all if `counts` is None. Indices
    outside `range(key_count)` are dropped.
    """
    own = indices[row].flatten()[: None if counts is None else int(counts[row])]
    return own[(own >= 0) & (own < key_count)].long()


def _selected_keys(cache: Tensor, indices: Tensor, counts: Tensor | None, row: int) -> Tensor:
    """Read the keys that query `row` attends to from a DeepSeek V4 cache, and dequantize them.

    `indices[row]` lists their slots. If `counts` is given, only the first `counts[row]` are used.
    """
    blocks, size = cache.shape[:2]
    slots = _selected_indices(indices, counts, row, blocks * size)
    parts = _values_and_scales(cache, size, _ROW_BYTES, _SCALE_BYTES)
    values, scales = (part[slots // size, slots % size] for part in parts)
    factors = (scales[:, :-1].float() - 127).exp2().repeat_interleave(_GROUP, dim=1)
    plain = values[:, :_NOPE_SIZE].view(_FP8).float() * factors
    return torch.cat([plain, values[:, _NOPE_SIZE:].view(torch.bfloat16)], dim=1)


def _attend_to(q: Tensor, keys: Tensor, width: int, scale: float, sinks: Tensor | None) -> Any:
    """Return the attention output and log-sum-exp for the heads of one query token.

    All heads share the same keys. Each value is the first `width` elements of its key.
    """
    keys = keys[:, None]
    out, head_lse = attend(q[None], keys, keys[..., :width], 0, Scoring(scale, False), sinks=sinks)
    return out[0], head_lse[:, 0]


@binding("_flashmla_C::sparse_prefill_fwd")
def _sparse_prefill(
    q: Tensor,
    keys: Tensor,
    indices: Tensor,
    scale: float,
    width: int,
    sinks: Tensor | None,
    counts: Tensor | None,
    out: Tensor | None,
) -> list[Tensor]:
    def sparse_prefill(q: Tensor, keys: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> None:
        indices, counts, sinks = rest
        for row, heads in enumerate(q):
            own = keys[_selected_indices(indices, counts, row, len(keys)), 0]
            out[row], lse[row] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:2], width)) if out is None else out
    # `largest` would hold the maximum logits. It is left unwritten, because vLLM never reads it.
    largest, lse = q.new_empty((2, *q.shape[:2]), dtype=torch.float32)
    launch_on_host(sparse_prefill, q, keys, out, lse, indices, counts, sinks, costly=True)
    return [out, largest, lse]


@binding("_flashmla_C::sparse_decode_fwd")
def _sparse_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    counts: Tensor | None,
    sinks: Tensor | None,
    plan: Tensor | None,
    splits: Tensor | None,
    other_cache: Tensor | None,
    other_indices: Tensor | None,
    other_counts: Tensor | None,
    width: int,
    scale: float,
    out: Tensor | None = None,
    *unused: bool,
) -> tuple[Any, ...]:
    if q.shape[1] != 1 or cache.shape[-1] != _ROW_BYTES + _SCALE_BYTES:
        raise NoStandInError.naming(
            "FlashMLA's sparse decoding, except in the form that DeepSeek V4 uses,"
        )

    def sparse_decode(q: Tensor, out: Tensor, lse: Tensor, sinks: Any, *rest: Any) -> None:
        sources = [source for source in (rest[:3], rest[3:]) if source[0] is not None]
        for row, heads in enumerate(q[:, 0]):
            own = torch.cat([_selected_keys(*source, row) for source in sources])  # type: ignore[call-arg]
            out[row, 0], lse[row, :, 0] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:3], width)) if out is None else out
    lse = q.new_empty((len(q), q.shape[2], 1), dtype=torch.float32)
    sources = (cache, indices, counts, other_cache, other_indices, other_counts)
    launch_on_host(sparse_decode, q, out, lse, sinks, *sources, costly=True)
    return out, lse, plan, splits
