"""FlashInfer's attention functions that take a block table: TRTLLM-GEN and XQA.

TRTLLM-GEN is vLLM's default on a B200. The kernels use their workspace and their counters only to
combine partial results, so the CPU implementations touch neither.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..cuda import device
from ..cuda.launches import launch_on_host
from ..errors import CudaError, NoStandInError
from ..kernels.attention import Scoring
from .attention_batches import (
    Sequence,
    attend_batch,
    checked_buffer,
    keys_and_values,
    lse_buffer,
    paged_sequences,
    query_rows,
)
from .registry import library_kernel, provides, reject_arguments

KVCache: TypeAlias = Tensor | tuple[Tensor, Tensor]
_COUNTER_BYTES = 4


@provides("flashinfer.utils.get_device_sm_count")
def get_device_sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@provides("flashinfer.utils.get_trtllm_gen_multi_ctas_kv_counter_bytes")
def get_trtllm_gen_multi_ctas_kv_counter_bytes(
    batch_size: int, num_qo_heads: int, sm_count: int
) -> int:
    """Return the size of a counter for each head of each sequence, rounded up to 8 counters."""
    return -(-max(batch_size * num_qo_heads, sm_count) // 8) * 8 * _COUNTER_BYTES


def check_counters(counters: Tensor | None, sequences: int, heads: int) -> None:
    """Raise ValueError, as FlashInfer does, if the buffer `counters` is too small for a batch."""
    processors = device.PROPERTIES.multi_processor_count
    needed = get_trtllm_gen_multi_ctas_kv_counter_bytes(sequences, heads, processors)
    if counters is not None and counters.nbytes < needed:
        raise ValueError(
            f"multi_ctas_kv_counter_buffer has {counters.nbytes} bytes, but needs {needed}"
        )


def _within_bounds(
    sequences: Iterable[Sequence], starts: Tensor, ends: Tensor
) -> Iterator[Sequence]:
    """Limit each query to the keys from its entry of `starts` to its entry of `ends`, inclusive."""
    for sequence in sequences:
        keys, rows = torch.arange(sequence.key_count), list(sequence.rows)
        visible = (starts[rows, None] <= keys) & (keys <= ends[rows, None])
        yield dataclasses.replace(sequence, visible=visible)


def _with_draft_mask(sequences: Iterable[Sequence], mask: Tensor) -> Iterator[Sequence]:
    """Apply XQA's `mask`, which has a bit for each pair of new tokens in a sequence."""
    octets = mask.flatten(0, -2).view(torch.uint8)
    bits = ((octets[..., None] >> torch.arange(8)) & 1).flatten(1).bool()
    for sequence in sequences:
        visible = torch.ones(len(sequence.rows), sequence.key_count, dtype=torch.bool)
        new = min(visible.shape)
        visible[:, sequence.key_count - new :] = bits[list(sequence.rows), :new]
        yield dataclasses.replace(sequence, visible=visible)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    table: Tensor,
    key_counts: Tensor,
    query_starts: Tensor | None,
    count: int,
    max_queries: int,
    scoring: Scoring,
    score_scale: Tensor | float,
    out_scale: Tensor | float,
    sinks: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    draft_mask: Tensor | None = None,
) -> None:
    """Compute attention for `count` sequences in a paged KV cache.

    If `query_starts` is None, each sequence has `max_queries` queries. A sequence with no keys,
    such as a CUDA graph's padding, is skipped, and its output rows are left unwritten.
    """
    rows = query_rows(query_starts, count, max_queries)
    sequences: Iterable[Sequence] = [
        each for each in paged_sequences(rows, key_counts, table) if each.key_count > 0
    ]
    if window_starts is not None and window_ends is not None:
        sequences = _within_bounds(sequences, window_starts, window_ends)
    if draft_mask is not None:
        sequences = _with_draft_mask(sequences, draft_mask)
    scoring = dataclasses.replace(scoring, scale=float(score_scale))
    attend_batch(q, k, v, out, lse, sequences, scoring, float(out_scale), sinks)


def _scoring(causal: bool, left: int, right: int, longest_key: int) -> Scoring:
    """Return TRTLLM-GEN's mask settings, without the scale.

    The host code chooses a kernel with no sliding window if the window covers `longest_key` keys. A
    CUDA graph freezes that choice at capture.
    """
    right = -1 if causal else right
    if not any(0 <= side < longest_key - 1 for side in (left, right)):
        left = right = -1
    return Scoring(1.0, causal, left, right, fa3_lse=True)


def _output(query: Tensor, out: Tensor | None, dtype: Any, sinks: Tensor | None) -> Tensor:
    """Return the output buffer for a TRTLLM-GEN call, after checking its type and the sinks'."""
    dtype = dtype or (query if out is None else out).dtype
    if dtype == "nvfp4":
        raise NoStandInError.naming("TRTLLM-GEN attention with NVFP4 output")
    if dtype not in (query.dtype, torch.float16, torch.bfloat16):
        raise ValueError(f"TRTLLM-GEN attention cannot turn {query.dtype} queries into {dtype}")
    if sinks is not None and sinks.dtype != torch.float32:
        raise CudaError("TRTLLM-GEN attention requires float32 sinks")
    return checked_buffer(out, query, query.shape, dtype)


def _require_trtllm_gen(backend: str) -> None:
    if backend not in ("auto", "trtllm-gen"):
        raise NoStandInError.naming(f"FlashInfer's attention backend {backend}")


@library_kernel("flashinfer.prefill.trtllm_batch_context_with_kv_cache")
def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: KVCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Tensor | float,
    bmm2_scale: Tensor | float,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    *,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Tensor | None = None,
    variable_window_token_ends: Tensor | None = None,
    **others: Any,
) -> Any:
    """Compute prefill attention. Bounds for each token, if given, replace the causal mask."""
    reject_arguments("trtllm_batch_context_with_kv_cache", **others)
    _require_trtllm_gen(backend)
    if not causal and (window_left < 0) != (window_right < 0):
        raise ValueError("non-causal TRTLLM-GEN attention needs both sides of a window, or neither")
    check_counters(multi_ctas_kv_counter_buffer, batch_size, query.shape[1])
    out, lse = _output(query, out, out_dtype, sinks), lse_buffer(lse, return_lse, query)
    causal = causal and variable_window_token_starts is None
    launch_on_host(
        paged_attention,
        *(query, *keys_and_values(kv_cache, kv_layout), out, lse),
        *(block_tables, seq_lens, cum_seq_lens_q, batch_size, max_q_len),
        *(_scoring(causal, window_left, window_right, max_kv_len), bmm1_scale, bmm2_scale, sinks),
        window_starts=variable_window_token_starts,
        window_ends=variable_window_token_ends,
        costly=True,
    )
    return (out, lse) if return_lse else out


@library_kernel("flashinfer.decode.trtllm_batch_decode_with_kv_cache")
def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: KVCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    *,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    **others: Any,
) -> Any:
    """Compute causal decode attention, for query lengths that are uniform or cumulative."""
    reject_arguments("trtllm_batch_decode_with_kv_cache", **others)
    _require_trtllm_gen(backend)
    if q_len_per_req is not None:
        count, max_q_len = len(query) // q_len_per_req, q_len_per_req
    else:
        assert max_q_len is not None and cum_seq_lens_q is not None
        count = len(cum_seq_lens_q) - 1
    check_counters(multi_ctas_kv_counter_buffer, count, query.shape[1])
    out, lse = _output(query, out, out_dtype, sinks), lse_buffer(lse, return_lse, query)
    launch_on_host(
        paged_attention,
        *(query, *keys_and_values(kv_cache, kv_layout), out, lse),
        *(block_tables, seq_lens, cum_seq_lens_q, count, max_q_len),
        *(_scoring(True, window_left, -1, max_seq_len), bmm1_scale, bmm2_scale, sinks),
        costly=True,
    )
    return (out, lse) if return_lse else out


@library_kernel("flashinfer.decode.xqa_batch_decode_with_kv_cache")
def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: KVCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int = 1,
    *,
    mask: Tensor | None = None,
    q_cu_seq_lens: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Compute decode attention as the FLASHINFER backend does on an H100.

    With several queries for each sequence, `mask` says which of the new tokens each one sees.
    """
    reject_arguments("xqa_batch_decode_with_kv_cache", **others)
    count = len(query) // q_len_per_req if q_cu_seq_lens is None else len(q_cu_seq_lens) - 1
    out = torch.empty_like(query) if out is None else out
    launch_on_host(
        paged_attention,
        *(query, *keys_and_values(kv_cache, kv_layout), out, None),
        *(block_tables, seq_lens, q_cu_seq_lens, count, q_len_per_req),
        *(Scoring(1.0, mask is None, window_left), bmm1_scale, bmm2_scale, sinks),
        draft_mask=mask,
        costly=True,
    )
    return out
