"""Sparse attention: the indexer's cache and choice of keys, and FlashMLA over those keys.

A block of either cache holds the values of all its tokens first, and then their scales.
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
_PLAIN, _ROTARY, _GROUP = 448, 64, 64  # DeepSeek V4's key: fp8 in groups, and then bfloat16.
_ROW_BYTES, _SCALE_BYTES = _PLAIN + 2 * _ROTARY, 8


def _parts(cache: Tensor, size: int, value_bytes: int, scale_bytes: int) -> tuple[Tensor, Tensor]:
    """Both as [blocks, block size, bytes]."""
    blocks = cache.view(torch.uint8).flatten(1)
    values, scales = blocks[:, : size * value_bytes], blocks[:, size * value_bytes :]
    return values.unflatten(1, (size, -1)), scales[:, : size * scale_bytes].unflatten(1, (size, -1))


def indexer_parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    return _parts(cache, cache.shape[1], cache.shape[-1] - 4, 4)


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


def _choose(logits: Tensor, starts: list[int], ends: list[int], out: Tensor) -> None:
    """Indices count from a row's start. A short row is filled up with -1."""
    for row, (start, end) in enumerate(zip(starts, ends, strict=False)):
        scores = logits[row, start : max(end, start)]
        best = scores.topk(min(len(scores), out.shape[1])).indices.sort().values
        out[row] = -1
        out[row, : len(best)] = best


@kernel("_C::top_k_per_row_prefill")
def _top_k_per_row_prefill(
    logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    _choose(logits, starts[:rows].tolist(), ends.tolist(), out)


@kernel("_C::top_k_per_row_decode")
def _top_k_per_row_decode(
    logits: Tensor, each: int, lengths: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.arange(1 - each, 1)
    _choose(logits, [0] * rows, ends.flatten().tolist(), out)


@kernel("_C::persistent_topk")
@kernel("_C::cooperative_topk")
def _top_k(logits: Tensor, lengths: Tensor, out: Tensor, *unused: Any) -> None:
    _choose(logits, [0] * len(logits), lengths.flatten().tolist(), out)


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
    """With no `epsilon`, the queries have been normed already."""
    queries = q.float() if epsilon is None else normalised(q, None, epsilon)
    key = key[:, None].float()
    rotate(positions, queries, key, q.shape[2], angles, False, _PLAIN)
    out.zero_()[:, : q.shape[1]] = queries
    plain, rotary = key[:, 0].to(q.dtype).split([_PLAIN, _ROTARY], dim=1)
    groups = plain.float().unflatten(1, (-1, _GROUP))
    powers = (groups.abs().amax(2).clamp_min(1e-4) / torch.finfo(_FP8).max).log2().ceil()
    quantized = to_fp8(groups / powers.exp2()[..., None], _FP8).flatten(1)
    values = torch.cat([quantized.view(torch.uint8), rotary.view(torch.uint8)], dim=1)
    scales = torch.nn.functional.pad(powers + 127, (0, 1))
    for part, rows in zip(
        _parts(cache, size, _ROW_BYTES, _SCALE_BYTES), (values, scales), strict=True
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
    if options:  # Torch leaves out those that are at their defaults.
        raise NoStandInError.naming("DeepSeek V4's cache write in another form")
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
        raise NoStandInError.naming("DeepSeek V4's cache write in another form")
    no_queries = key.new_empty((len(key), 0, key.shape[1]))
    _insert(no_queries, no_queries, key, cache, slots, positions, angles, None, size)


def _chosen(indices: Tensor, counts: Tensor | None, row: int, most: int) -> Tensor:
    own = indices[row].flatten()[: None if counts is None else int(counts[row])]
    return own[(own >= 0) & (own < most)].long()


def _unpacked(cache: Tensor, indices: Tensor, counts: Tensor | None, row: int) -> Tensor:
    blocks, size = cache.shape[:2]
    slots = _chosen(indices, counts, row, blocks * size)
    parts = _parts(cache, size, _ROW_BYTES, _SCALE_BYTES)
    values, scales = (part[slots // size, slots % size] for part in parts)
    factors = (scales[:, :-1].float() - 127).exp2().repeat_interleave(_GROUP, dim=1)
    plain = values[:, :_PLAIN].view(_FP8).float() * factors
    return torch.cat([plain, values[:, _PLAIN:].view(torch.bfloat16)], dim=1)


def _attend_to(q: Tensor, keys: Tensor, width: int, scale: float, sinks: Tensor | None) -> Any:
    """One token's heads, which share every key. A value is the first part of its key."""
    keys = keys[:, None]
    out, total = attend(q[None], keys, keys[..., :width], 0, Scoring(scale, False), sinks=sinks)
    return out[0], total[:, 0]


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
    def sparse_prefill(q: Tensor, keys: Tensor, out: Tensor, totals: Tensor, *rest: Any) -> None:
        indices, counts, sinks = rest
        for row, heads in enumerate(q):
            own = keys[_chosen(indices, counts, row, len(keys)), 0]
            out[row], totals[row] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:2], width)) if out is None else out
    largest, totals = q.new_empty((2, *q.shape[:2]), dtype=torch.float32)  # vLLM reads no largest.
    launch_on_host(sparse_prefill, q, keys, out, totals, indices, counts, sinks, costly=True)
    return [out, largest, totals]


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
        raise NoStandInError.naming("FlashMLA's sparse decoding, other than DeepSeek V4's,")

    def sparse_decode(q: Tensor, out: Tensor, totals: Tensor, sinks: Any, *rest: Any) -> None:
        sources = [source for source in (rest[:3], rest[3:]) if source[0] is not None]
        for row, heads in enumerate(q[:, 0]):
            own = torch.cat([_unpacked(*source, row) for source in sources])  # type: ignore[call-arg]
            out[row, 0], totals[row, :, 0] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:3], width)) if out is None else out
    totals = q.new_empty((len(q), q.shape[2], 1), dtype=torch.float32)
    sources = (cache, indices, counts, other_cache, other_indices, other_counts)
    launch_on_host(sparse_decode, q, out, totals, sinks, *sources, costly=True)
    return out, totals, plan, splits
