"""FlashAttention 2 and 3, for batches of varying length, paged or not.

Kept: masks align with the end of the keys. Rows that belong to no sequence are not written,
and a query that sees no key gives zeros. Dropped: tiling, and so the order of rounding.
"""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_views
from ..errors import CudaError, IllegalAddressError, NoStandInError
from .registry import binding, kernel

_QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool
    left: int = -1
    right: int = -1
    """How far a query sees to each side, or -1 for all the way."""
    softcap: float = 0.0


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: int,
    scoring: Scoring,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each is [tokens, heads, size], and query 0 is at position `first` among the keys.

    Gives the output, and the log of each softmax's sum as [heads, tokens].
    """
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    behind = torch.arange(first, first + len(q))[:, None] - torch.arange(len(k))
    if slopes is not None:
        scores -= slopes.view(k.shape[1], -1, 1, 1) * behind.abs()
    if scoring.causal or scoring.right >= 0:
        scores.masked_fill_(behind < (0 if scoring.causal else -scoring.right), -torch.inf)
    if scoring.left >= 0:
        scores.masked_fill_(behind > scoring.left, -torch.inf)
    total = scores.logsumexp(-1)
    total.masked_fill_(total == -torch.inf, torch.inf)  # FlashAttention 2's mark of no keys.
    # A sink takes its share of each softmax, and has no value.
    whole = total if sinks is None else total.logaddexp(sinks.float().view(k.shape[1], -1, 1))
    weights = (scores - whole[..., None]).exp()
    return torch.einsum("hgqk,khd->qhgd", weights, v.float()).flatten(1, 2), total.flatten(0, 1)


def paged_rows(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    size = cache.shape[1]
    used = blocks[start // size : -(-end // size)].long()
    if end > len(blocks) * size or not ((used >= 0) & (used < len(cache))).all():
        raise IllegalAddressError(
            f"attention over {end} tokens reads blocks {used.tolist()} of {len(cache)}, "
            f"through a table that has room for {len(blocks) * size} tokens"
        )
    return cache[used].flatten(0, 1)[start % size :][: end - start]


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    totals: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_counts: Tensor | None,
    table: Tensor | None,
    slopes: Tensor | None,
    scoring: Scoring,
    sinks: Tensor | None = None,
    value_queries: Tensor | None = None,
) -> None:
    """`value_queries` are scored against the values, as latent attention has it."""
    q = q if value_queries is None else torch.cat([q, value_queries], dim=-1)
    counts = (key_starts.diff() if key_counts is None else key_counts).tolist()
    for sequence, (begin, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        if end <= begin:
            continue
        count = counts[sequence]
        first = count - (end - begin)
        # Blocks that have left a sliding window are freed, and may hold anything.
        oldest = max(first - scoring.left, 0) if scoring.left >= 0 else 0
        if table is None:
            keys, values = (x[int(key_starts[sequence]) :][oldest:count] for x in (k, v))
        else:
            keys, values = (paged_rows(x, table[sequence], oldest, count) for x in (k, v))
        keys = keys if value_queries is None else torch.cat([keys, values], dim=-1)
        own_slopes = slopes[sequence] if slopes is not None and slopes.dim() == 2 else slopes
        for start in range(begin, end, _QUERIES_AT_ONCE):
            rows, at = slice(start, min(start + _QUERIES_AT_ONCE, end)), first + start - begin
            seen = max(at + _QUERIES_AT_ONCE - oldest, 0) if scoring.causal else None
            out[rows], totals[:, rows] = attend(
                q[rows], keys[:seen], values[:seen], at - oldest, scoring, own_slopes, sinks
            )


@binding("_vllm_fa2_C::varlen_fwd")
def _varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    query_starts: Tensor,
    key_starts: Tensor,
    key_counts: Tensor | None,
    left_padding: Tensor | None,
    table: Tensor | None,
    slopes: Tensor | None,
    longest_query: int,
    longest_key: int,
    dropout: float,
    scale: float,
    zero_first: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    *unused: Any,
) -> list[Tensor]:
    if dropout or left_padding is not None:
        raise NoStandInError.naming("FlashAttention with dropout or left padding")
    if not q.dtype == k.dtype == v.dtype:
        raise CudaError("query, key and value must have the same dtype")
    out = torch.empty_like(q) if out is None else out
    totals = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    if zero_first:
        out.zero_()
    # The host drops a window that no key can leave, and a graph keeps that choice.
    left, right = (side if side < longest_key else -1 for side in (left, right))
    layout = (query_starts, key_starts, key_counts, table, slopes)
    scoring = Scoring(scale, causal, left, right, softcap)
    launch_on_views(_flash_attention, q, k, v, out, totals, *layout, scoring, costly=True)
    return [out, totals]


@binding("_vllm_fa3_C::fwd")
def _fwd(*arguments: Any) -> list[Tensor]:
    names = (each.name for each in torch.ops._vllm_fa3_C.fwd.default._schema.arguments)
    given = SimpleNamespace(**dict(zip(names, arguments, strict=False)))
    q, v = given.q, given.v
    others = (given.k_new, given.seqused_q, given.kv_batch_idx, given.leftpad_k, given.rotary_cos)
    if any(each is not None for each in others) or q.itemsize == 1 or given.cp_world_size > 1:
        raise NoStandInError.naming("FlashAttention 3 in fp8, or with a cache that it updates,")
    out = q.new_empty((*q.shape[:2], v.shape[-1])) if given.out is None else given.out
    totals = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    window = (given.window_size_left, given.window_size_right)
    scoring = Scoring(given.softmax_scale, given.is_causal, *window, given.softcap)
    layout = (given.cu_seqlens_q, given.cu_seqlens_k, given.seqused_k, given.page_table, None)
    more = (scoring, given.s_aux, given.q_v)
    launch_on_views(_flash_attention, q, given.k, v, out, totals, *layout, *more, costly=True)
    return [out, totals, totals.new_empty(0), totals.new_empty(0)]


@binding("_vllm_fa3_C::get_scheduler_metadata")
def _plan_tiles(*unused: Any) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device="cuda")


@kernel("_C::merge_attn_states")
def _merge_attn_states(
    out: Tensor,
    out_total: Tensor | None,
    prefix: Tensor,
    prefix_total: Tensor,
    suffix: Tensor,
    suffix_total: Tensor,
    rows_with_prefix: int | None = None,
    out_scale: Tensor | None = None,
) -> None:
    """Joins attention over two runs of keys. An infinite total marks a run with none."""
    if out_scale is not None:
        raise NoStandInError.naming("merge_attn_states into fp8")
    totals = torch.stack([prefix_total, suffix_total])[..., : len(out)]
    totals = totals.masked_fill(totals.isinf(), -torch.inf)
    if rows_with_prefix is not None:
        totals[0, :, rows_with_prefix:] = -torch.inf
    total = totals.logsumexp(0)
    shares = (totals - total).exp().mT[..., None]
    merged = prefix[: len(out)] * shares[0] + suffix[: len(out)] * shares[1]
    merged = torch.where(total.mT[..., None] == -torch.inf, prefix[: len(out)], merged)
    if rows_with_prefix is not None:
        merged[rows_with_prefix:] = suffix[rows_with_prefix : len(out)]
    out.copy_(merged)
    if out_total is not None:
        out_total.copy_(total)
