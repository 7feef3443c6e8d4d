"""CPU implementations of FlashAttention 2 and 3 for variable-length batches, paged or not.

They reject the inputs that the real host code rejects. They also make the same host-side decisions
from the maximum query and key lengths, so a CUDA graph freezes those decisions at capture. Output
rows that belong to no sequence are left unwritten.
"""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import CudaError, NoStandInError
from .attention import Scoring, attend, paged_rows
from .registry import binding

_SCORES_AT_ONCE = 1 << 19
"""The most query-key pairs to compute at a time, so that their scores fit in the CPU's cache."""
_LARGEST_HEAD = 256
_PAGED_TILE, _LARGEST_TILE = 64, 128


def _descaled(x: Tensor, scales: Tensor | None, sequence: int) -> Tensor:
    """Return `x` in float32, multiplied by this sequence's per-head fp8 scales if it has any."""
    if scales is None:
        return x.float()
    return x.float() * scales[sequence].repeat_interleave(x.shape[1] // scales.shape[1])[:, None]


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor,
    key_counts: Tensor | None,
    table: Tensor | None,
    scoring: Scoring,
    max_queries: int,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    value_queries: Tensor | None = None,
    *descales: Tensor | None,
) -> None:
    """Compute attention for a batch, writing the output to `out` and the log-sum-exp to `lse`.

    `query_starts` and `key_starts` are cumulative sequence lengths, `key_counts` is `seqused_k`,
    and `table` is the block table, if the keys are paged. If `query_starts` is None, each row of
    `q` is its own sequence. Only the first `max_queries` rows of each sequence are computed.
    `value_queries` are multiplied with the values and added to the scores, as MLA requires. For fp8
    inputs, `descales` holds the scales of the queries, keys and values, each [sequences, key
    heads].
    """
    q = q if value_queries is None else torch.cat([q, value_queries], dim=-1)
    counts = (key_starts.diff() if key_counts is None else key_counts).tolist()
    starts = range(len(q) + 1) if query_starts is None else query_starts.tolist()
    for sequence, (begin, end) in enumerate(itertools.pairwise(starts)):
        if end <= begin:
            continue
        count = counts[sequence]
        first = count - (end - begin)
        end = min(end, begin + max_queries)
        # Skip blocks before the sliding window. vLLM frees them, so they may hold anything.
        oldest = max(first - scoring.left, 0) if scoring.left >= 0 else 0
        if table is None:
            keys, values = (x[int(key_starts[sequence]) :][oldest:count] for x in (k, v))
        else:
            keys, values = (paged_rows(x, table[sequence], oldest, count) for x in (k, v))
        queries = q
        if descales:
            queries, keys, values = (
                _descaled(x, scales, sequence)
                for x, scales in zip((q, keys, values), descales, strict=True)
            )
        keys = keys if value_queries is None else torch.cat([keys, values], dim=-1)
        own_slopes = slopes[sequence] if slopes is not None and slopes.dim() == 2 else slopes
        keys, values = keys.float(), values.float()
        at_once = max(_SCORES_AT_ONCE // max(len(keys), 1), 1)
        for start in range(begin, end, at_once):
            rows, at = slice(start, min(start + at_once, end)), first + start - begin
            seen = max(at + at_once - oldest, 0) if scoring.causal else None
            out[rows], lse[:, rows] = attend(
                queries[rows], keys[:seen], values[:seen], at - oldest, scoring, own_slopes, sinks
            )


def _require(holds: bool, what: str) -> None:
    """Unless `holds` is true, raise CudaError with the message "FlashAttention requires `what`"."""
    if not holds:
        raise CudaError(f"FlashAttention requires {what}")


def _check_both_versions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor | None,
    key_counts: Tensor | None,
    table: Tensor | None,
    takes_fp8: bool = False,
) -> None:
    """Raise CudaError for inputs that both FlashAttention 2 and 3 reject.

    This checks the dtypes, the head size, and that the block table and `key_counts` have one row
    per sequence. `takes_fp8` also allows fp8 inputs, as FlashAttention 3 does.
    """
    is_fp8 = takes_fp8 and q.dtype == torch.float8_e4m3fn
    _require(is_fp8 or q.dtype in (torch.float16, torch.bfloat16), "float16 or bfloat16 inputs")
    _require(q.dtype == k.dtype == v.dtype, "the same dtype for query, key and value")
    head = q.shape[-1]
    _require(head <= _LARGEST_HEAD, f"a head size of at most {_LARGEST_HEAD}, not {head}")
    _require(head % 8 == v.shape[-1] % 8 == 0, "a head size that is a multiple of 8")
    indices = [each for each in (query_starts, key_starts, key_counts, table) if each is not None]
    _require(all(each.dtype == torch.int32 for each in indices), "int32 index tensors")
    batch = len(query_starts) - 1
    for name, given in (("the block table", table), ("seqused_k", key_counts)):
        if given is not None:
            _require(
                len(given) == batch,
                f"one row per sequence in {name}, but got {len(given)} rows for {batch} sequences",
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
    _check_both_versions(q, k, v, query_starts, key_starts, key_counts, table)
    _require(q.shape[-1] == v.shape[-1], "the same head size for queries and values")
    _require(table is None or k.shape[1] % 16 == 0, "a block size that is a multiple of 16")
    is_decoding = longest_query == 1 and slopes is None
    # In a grouped-query decode, the real kernel treats the heads of a group as the queries of one
    # sequence. It then never reads `query_starts`.
    is_regrouped = is_decoding and q.shape[1] > k.shape[-2] and left < 0 and right < 0
    if is_regrouped:
        _require(len(q) == len(query_starts) - 1, "one query per sequence in a GQA decode")
    out = torch.empty_like(q) if out is None else out
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    if zero_first:
        out.zero_()
    left, right = (side if side < longest_key else -1 for side in (left, right))
    scoring = Scoring(scale, causal and not is_decoding, left, right, softcap)
    layout = (None if is_regrouped else query_starts, key_starts, key_counts, table)
    tile = _LARGEST_TILE if table is None else _PAGED_TILE
    # The real launch grid covers only this many queries per sequence. Later rows stay unwritten.
    covered = -(-longest_query // tile) * tile
    launch_on_host(
        _flash_attention, q, k, v, out, lse, *layout, scoring, covered, slopes, costly=True
    )
    return [out, lse]


def _fa3_scoring(given: SimpleNamespace) -> Scoring:
    """Return the scale and mask settings for the FlashAttention 3 call with the arguments `given`.

    Like the real host code, this drops a sliding window that covers the longest sequence. It also
    drops the causal mask if no window remains and the longest sequence has one query, unless the
    keys are paged and the head size is from 65 to 128.
    """
    left, right = given.window_size_left, given.window_size_right
    if given.max_seqlen_k is not None and left >= given.max_seqlen_k - 1:
        left = -1
    if right >= given.max_seqlen_q - 1:
        right = -1
    stays_causal = given.page_table is not None and 64 < given.q.shape[-1] <= 128
    is_unmasked = given.max_seqlen_q == 1 and left == right == -1 and not stays_causal
    causal = given.is_causal and not is_unmasked
    return Scoring(given.softmax_scale, causal, left, right, given.softcap, fa3_lse=True)


@binding("_vllm_fa3_C::fwd")
def _fwd(*arguments: Any) -> list[Tensor]:
    names = (each.name for each in torch.ops._vllm_fa3_C.fwd.default._schema.arguments)
    given = SimpleNamespace(**dict(zip(names, arguments, strict=False)))
    q, k, v = given.q, given.k, given.v
    others = (given.k_new, given.seqused_q, given.kv_batch_idx, given.leftpad_k, given.rotary_cos)
    if any(each is not None for each in others) or given.cp_world_size > 1:
        raise NoStandInError.naming(
            "FlashAttention 3 with context parallelism or its KV-cache update arguments"
        )
    layout = (given.cu_seqlens_q, given.cu_seqlens_k, given.seqused_k, given.page_table)
    _check_both_versions(q, k, v, *layout, takes_fp8=True)
    descales = (given.q_descale, given.k_descale, given.v_descale) if q.itemsize == 1 else ()
    kind = torch.bfloat16 if descales else q.dtype
    out = q.new_empty((*q.shape[:2], v.shape[-1]), dtype=kind) if given.out is None else given.out
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    more = (_fa3_scoring(given), len(q), None, given.s_aux, given.q_v, *descales)
    launch_on_host(_flash_attention, q, k, v, out, lse, *layout, *more, costly=True)
    return [out, lse, lse.new_empty(0), lse.new_empty(0)]


@binding("_vllm_fa3_C::get_scheduler_metadata")
def _get_scheduler_metadata(*unused: Any) -> Tensor:
    """Return a placeholder for the tile schedule, which the CPU implementation does not use."""
    return torch.zeros(1, dtype=torch.int32, device="cuda")
