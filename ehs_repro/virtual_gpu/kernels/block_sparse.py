"""MiniMax-M3's block-sparse attention kernels for a B200 (vLLM's bundled fmha_sm100 package).

An indexer scores each page of keys by its highest logit. Each query then attends to its best pages.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .attention import Scoring, attend, paged_rows


def _keys_of(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """Return a sequence's rows, [length, heads, size], from [pages, heads, page size, size]."""
    return paged_rows(cache.transpose(1, 2), pages, 0, length)


def _causal_logits(queries: Tensor, keys: Tensor) -> Tensor:
    """Return [heads, queries, keys] logits. The queries are the last tokens of the sequence."""
    by_head = keys.float().repeat_interleave(queries.shape[1] // keys.shape[1], 1)
    logits = queries.float().transpose(0, 1) @ by_head.permute(1, 2, 0)
    future = logits.new_ones(logits.shape[1:], dtype=torch.bool).triu(len(keys) - len(queries) + 1)
    return logits.masked_fill(future, -torch.inf)


def _score_pages(out: Tensor, queries: Tensor, cache: Tensor, pages: Tensor, length: int) -> None:
    """Write each page's highest logit to `out`, [queries, heads, pages]. Later pages stay as is."""
    logits = _causal_logits(queries, _keys_of(cache, pages, length))
    for page, part in enumerate(logits.split(cache.shape[2], -1) if length else ()):
        out[..., page] = part.amax(-1).T


def decode_scores(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *sizes: int,
    score_out: Tensor,
) -> Tensor:
    """Score the pages for a batch of decodes. `score_out` is [heads, tokens, pages]."""

    def index_decode_score(
        out: Tensor, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor
    ) -> None:
        rows = zip(out.chunk(len(table)), q.chunk(len(table)), table, lens.tolist(), strict=True)
        for scores, queries, pages, length in rows:
            _score_pages(scores, queries, cache[:, None], pages, length)

    out = score_out.transpose(0, 1)
    launch_on_host(
        index_decode_score, out, idx_q, index_kv_cache, block_table, seq_lens, costly=True
    )
    return score_out


def plan_scores(
    qo_segment_lens: Tensor,
    kv_segment_lens: Tensor,
    num_qo_heads: int,
    *,
    qo_offset: Tensor,
    causal: bool,
    **tuning: Any,
) -> dict[str, Any]:
    """Return the plan for `prefill_scores`. The lengths are CPU tensors."""
    if not (causal and torch.equal(qo_offset, kv_segment_lens - qo_segment_lens)):
        raise NoStandInError.naming("fmha_sm100 with queries that do not end their sequences")
    return {"lengths": list(zip(qo_segment_lens.tolist(), kv_segment_lens.tolist(), strict=True))}


def prefill_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan_info: dict[str, Any],
    *,
    kv_indices: Tensor,
    max_score: Tensor,
    sm_scale: float,
    output_maxscore: bool,
    output_o: bool,
) -> tuple[None, Tensor]:
    """Score the pages for a batch of prefills. `kv_indices` lists each sequence's pages in turn.

    The scores only rank the pages, so `sm_scale` is not applied.
    """
    if output_o or not output_maxscore:
        raise NoStandInError.naming("fmha_sm100's dense attention")

    def fmha_sm100(out: Tensor, q: Tensor, cache: Tensor, pages: Tensor) -> None:
        for count, length in plan_info["lengths"]:
            _score_pages(out[:count], q[:count], cache, pages, length)
            out, q, pages = out[count:], q[count:], pages[-(-length // cache.shape[2]) :]

    launch_on_host(fmha_sm100, max_score, q, k, kv_indices, costly=True)
    return None, max_score


def sparse_topk_select(
    max_score: Tensor,
    topk: int,
    num_valid_pages: Tensor,
    output: Tensor,
    force_begin_blocks: int = 0,
    force_end_blocks: int = 0,
    max_score_layout: str = "HKT",
) -> Tensor:
    """Write each token's and head's best pages in ascending order, padded with -1."""
    if max_score_layout != "THK":
        raise NoStandInError.naming(f"sparse_topk_select with the layout {max_score_layout}")

    def select(out: Tensor, scores: Tensor, counts: Tensor) -> None:
        out.fill_(-1)
        for token, count in enumerate(counts.tolist()):
            valid = scores[token, :, :count].clone()
            valid[:, :force_begin_blocks] = valid[:, max(count - force_end_blocks, 0) :] = torch.inf
            out[token, :, : min(topk, count)] = valid.topk(min(topk, count)).indices.sort().values

    launch_on_host(select, output, max_score, num_valid_pages, costly=True)
    return output


def build_k2q_csr(
    q2k_indices: Tensor, *sizes: Any, return_schedule: bool = False, **hints: int
) -> tuple[Tensor | None, ...]:
    """Return a copy of the chosen pages, in place of the reverse index that the real kernel reads.

    vLLM only passes the results on to `sparse_atten_func`.
    """
    return (None, q2k_indices.clone(), None)[: 3 if return_schedule else 2]


def sparse_atten_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2q_row_ptr: None,
    k2q_q_indices: Tensor,
    topK: int,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    blk_kv: int,
    causal: bool,
    softmax_scale: float,
    page_table: Tensor,
    seqused_k: Tensor,
    schedule: None,
    out: Tensor,
) -> Tensor:
    """Attend to the pages that were chosen for each query and KV head."""
    if not causal:
        raise NoStandInError.naming("block-sparse attention without a causal mask")

    def attend_to_pages(
        out: Tensor, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, *batch: Tensor
    ) -> None:
        starts, table, lengths = batch
        group, scoring = q.shape[1] // k.shape[1], Scoring(softmax_scale, causal=True)
        for sequence, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
            length = int(lengths[sequence])
            keys, values = (_keys_of(cache, table[sequence], length) for cache in (k, v))
            if start == end:
                continue
            seen = (
                chosen[:, start:end, :, None] == torch.arange(length, device=q.device) // blk_kv
            ).any(2)
            bias = torch.where(seen, 0.0, -torch.inf).repeat_interleave(group, 0)
            first = length - (end - start)
            out[start:end] = attend(q[start:end], keys, values, first, scoring, bias=bias)[0]

    batch = (cu_seqlens_q, page_table, seqused_k)
    launch_on_host(attend_to_pages, out, q, k, v, k2q_q_indices, *batch, costly=True)
    return out
