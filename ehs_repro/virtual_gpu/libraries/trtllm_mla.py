"""FlashInfer's TRTLLM-GEN kernels for multi-head latent attention (MLA), used on a B200."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels.attention import Scoring
from .attention_batches import (
    LOG2_E,
    Sequence,
    attend_batch,
    checked_buffer,
    lse_buffer,
    paged_sequences,
    query_rows,
    selected_sequences,
)
from .registry import library_kernel, reject_arguments
from .trtllm_attention import check_counters

# The pairs of kv_lora_rank and qk_rope_head_dim that FlashInfer has kernels for.
_SUPPORTED_SIZES = ((512, 64), (256, 64), (512, 0))
_TOKENS_PER_TILE = 128


def _as_single_tokens(cache: Tensor) -> Tensor:
    """View a paged cache as blocks of one token, numbered by their distance from the first.

    The sparse kernel addresses rows in that way, so its indices count any gaps between blocks.
    """
    blocks, size, _, width = cache.shape
    count = (blocks - 1) * cache.stride(0) // width + size
    return cache.as_strided((count, 1, 1, width), (width, width, width, 1))


def _mla_decode(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: Tensor | None,
    table: Tensor,
    key_counts: Tensor,
    query_starts: Tensor | None,
    count: int,
    length: int,
    is_sparse: bool,
    selected_counts: Tensor | None,
    score_scale: Tensor | float,
    out_scale: Tensor | float,
    sinks: Tensor | None,
    lse_scale: float,
) -> None:
    """Compute causal attention for `count` sequences, whose values are the start of their keys.

    If `query_starts` is None, each sequence has `length` queries. If `is_sparse`, `table` has a row
    of token indices for each query. Of those, the query uses its entry of `selected_counts`, or by
    default as many as there are tokens up to itself. Rows with no keys are left unwritten.
    """
    rows = query_rows(query_starts, count, length)
    if not is_sparse:
        sequences = paged_sequences(rows, key_counts, table)
    else:
        counts = [
            keys - (own.stop - 1 - row)
            for own, keys in zip(rows, key_counts.tolist(), strict=False)
            for row in own
        ]
        counts = counts if selected_counts is None else selected_counts.tolist()
        cache, sequences = _as_single_tokens(cache), selected_sequences(table, counts)
    attend_batch(
        *(q, cache, cache[..., : out.shape[-1]], out, lse),
        sequences=(each for each in sequences if each.key_count > 0),
        scoring=Scoring(float(score_scale), causal=True, fa3_lse=True),
        out_scale=out_scale,
        sinks=sinks,
        lse_scale=lse_scale,
    )


def _check_dense_table(table: Tensor, count: int, block_size: int, is_aligned: bool) -> None:
    """Raise ValueError for a block table that FlashInfer rejects.

    If `is_aligned`, each of its `count` rows must cover a whole number of tiles.
    """
    if len(table) != count:
        raise ValueError(f"MLA decode got {count} sequences and {len(table)} block table rows")
    if is_aligned and table.shape[-1] * block_size % _TOKENS_PER_TILE:
        raise ValueError(
            f"MLA decode needs a block table for a multiple of {_TOKENS_PER_TILE} tokens, but got "
            f"{table.shape[-1]} blocks of {block_size}"
        )


@library_kernel(
    "flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla",
    "flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla",
)
def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    sinks: Any = None,
    *,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    return_lse_base: str | None = None,
    **others: Any,
) -> Any:
    """Compute dense or sparse MLA decode attention. The output is always bfloat16.

    `query` is [sequences, queries, heads, size], or [tokens, heads, size] with `cum_seq_lens_q`.
    """
    reject_arguments("trtllm_batch_decode_with_kv_cache_mla", **others)
    if backend not in ("auto", "trtllm-gen", "cute-dsl") or kv_cache.dtype == torch.uint8:
        raise NoStandInError.naming(f"FlashInfer's {backend} MLA decode on {kv_cache.dtype}")
    if (kv_lora_rank, qk_rope_head_dim) not in _SUPPORTED_SIZES:
        raise ValueError(
            f"FlashInfer has no MLA kernel for kv_lora_rank={kv_lora_rank} and "
            f"qk_rope_head_dim={qk_rope_head_dim}"
        )
    cache = (kv_cache[:, 0] if kv_cache.dim() == 4 else kv_cache).unsqueeze(2)
    is_uniform = cum_seq_lens_q is None
    count, length = query.shape[:2] if cum_seq_lens_q is None else (len(cum_seq_lens_q) - 1, 0)
    if not sparse_mla_top_k:
        is_aligned = backend != "trtllm-gen" if is_uniform else backend == "cute-dsl"
        _check_dense_table(block_tables, count, cache.shape[1], is_aligned)
    check_counters(multi_ctas_kv_counter_buffer, count, query.shape[-2])
    out = checked_buffer(out, query, (*query.shape[:-1], kv_lora_rank), torch.bfloat16)
    q = query.flatten(0, -3)
    flat_lse = lse_buffer(None if lse is None else lse.flatten(0, -2), return_lse, q)
    is_natural = return_lse_base == "basee" if return_lse_base else backend == "cute-dsl"
    launch_on_host(
        _mla_decode,
        *(q, cache, out.view(len(q), *out.shape[-2:]), flat_lse, block_tables.flatten(0, -2)),
        *(seq_lens, cum_seq_lens_q, count, length, sparse_mla_top_k > 0, sparse_mla_top_k_lens),
        *(bmm1_scale, bmm2_scale, sinks[0] if isinstance(sinks, (list, tuple)) else sinks),
        lse_scale=1.0 if is_natural else LOG2_E,
        costly=True,
    )
    return (out, flat_lse if lse is None else lse) if return_lse else out


def _ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    query_starts: Tensor,
    key_starts: Tensor,
    count: int,
    scoring: Scoring,
    score_scale: Tensor | float,
    out_scale: Tensor | float,
    sinks: Tensor | None,
) -> None:
    """Compute attention for `count` sequences whose keys are concatenated."""
    rows, key_rows = (query_rows(starts, count, 0) for starts in (query_starts, key_starts))
    sequences = [
        Sequence(own, len(keys), keys.start)
        for own, keys in zip(rows, key_rows, strict=True)
        if keys
    ]
    scoring = dataclasses.replace(scoring, scale=float(score_scale))
    attend_batch(q, k, v, out, lse, sequences, scoring, out_scale, sinks)


@library_kernel("flashinfer.prefill.trtllm_ragged_attention_deepseek")
def trtllm_ragged_attention_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    workspace_buffer: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Tensor | float,
    bmm2_scale: Tensor | float,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    enable_pdl: bool,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Tensor | None = None,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    backend: str = "trtllm-gen",
    skip_all_rows_active_check: bool = True,
    **others: Any,
) -> Any:
    """Compute MLA prefill attention. Both backends, TRTLLM-GEN and CuTe DSL, give this result."""
    checks_rows = not skip_all_rows_active_check
    reject_arguments(
        "trtllm_ragged_attention_deepseek", skip_all_rows_active_check=checks_rows, **others
    )
    if out is None:
        dtype = torch.bfloat16 if query.itemsize == 1 else query.dtype
        out = query.new_empty((*query.shape[:2], value.shape[2]), dtype=dtype)
    lse = lse_buffer(lse, return_lse, query)
    launch_on_host(
        _ragged_attention,
        *(query, key, value, out, lse, cum_seq_lens_q, cum_seq_lens_kv, batch_size),
        *(Scoring(1.0, is_causal, window_left, fa3_lse=True), bmm1_scale, bmm2_scale),
        sinks=attention_sinks,
        costly=True,
    )
    return (out, lse) if return_lse else out
