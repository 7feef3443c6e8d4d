"""FlashAttention 4, which vLLM ships as CuTe DSL source and compiles on first use.

vLLM uses it on a B200 for MLA prefill, non-causal attention and vision encoders, and on an H100 for
heads of size 512 and fp8 KV caches.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda import device
from ..cuda.launches import launch_on_host
from ..errors import CudaError
from ..kernels.attention import Scoring
from .attention_batches import (
    Sequence,
    attend_batch,
    checked_buffer,
    query_rows,
    selected_sequences,
)
from .registry import library_kernel, reject_arguments

INTERFACE = "vllm.vllm_flash_attn.cute.interface"
_HOPPER = 9


@dataclass(frozen=True)
class _Batch:
    """The tensors that say where each sequence's queries and keys are."""

    query_starts: Tensor
    key_starts: Tensor | None
    key_counts: Tensor | None
    table: Tensor | None
    selected: Tensor | None
    """For sparse attention, the indices of each query's keys within its sequence."""
    selected_counts: Tensor | None

    def sequences(self) -> Iterator[tuple[int, Sequence]]:
        """Yield each sequence with its index. In sparse attention, each query is a sequence."""
        starts = [] if self.key_starts is None else self.key_starts.tolist()
        for index, rows in enumerate(query_rows(self.query_starts, len(self.query_starts) - 1, 0)):
            if self.key_counts is None:
                count = starts[index + 1] - starts[index]
            else:
                count = int(self.key_counts[index])
            if self.selected is None:
                keys_at = starts[index] if self.table is None else self.table[index]
                yield index, Sequence(rows, count, keys_at)
                continue
            own = self.selected[rows.start : rows.stop]
            own = torch.where((own >= 0) & (own < count), own + starts[index], -1)
            counts = [own.shape[1]] * len(rows)
            if self.selected_counts is not None:
                counts = self.selected_counts[rows.start : rows.stop].tolist()
            for row, each in zip(rows, selected_sequences(own, counts), strict=True):
                yield index, dataclasses.replace(each, rows=range(row, row + 1))


def _with_mask(
    sequence: Sequence, index: int, mask_mod: Callable[..., Tensor], aux: tuple[Tensor, ...]
) -> Sequence:
    """Return `sequence` with the mask that `mask_mod` gives, evaluated for all pairs at once."""
    queries, keys = len(sequence.rows), sequence.key_count
    lengths = SimpleNamespace(seqlen_q=queries, seqlen_k=keys)
    positions = torch.arange(queries)[:, None], torch.arange(keys)
    visible = mask_mod([index], None, *positions, lengths, aux)
    return dataclasses.replace(sequence, visible=visible.expand(queries, keys))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    *aux: Tensor,
    qv: Tensor | None,
    scoring: Scoring,
    causal_flags: Tensor | None,
    sinks: Tensor | None,
    mask_mod: Callable[..., Tensor] | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    output_scale: Tensor | None,
    **layout: Any,
) -> None:
    """Compute attention for the batch that `layout` describes. `lse` is [tokens, heads].

    `causal_flags` says for each sequence whether it is causal, and `aux` holds the tensors that
    `mask_mod` reads. Each descale is [sequences, key heads].
    """
    batch = _Batch(**layout)
    queries = torch.cat([each.float() for each in (q, qv) if each is not None], dim=-1)
    if batch.selected is not None:
        k, v = k[:, None], v[:, None]

    def for_each_head(scales: Tensor, index: int) -> Tensor:
        by_key_head = scales.expand(len(batch.query_starts) - 1, v.shape[-2])[index]
        return by_key_head.repeat_interleave(q.shape[1] // v.shape[-2])[:, None]

    for index, sequence in batch.sequences():
        if not (rows := sequence.rows):
            continue
        for scales in (q_descale, k_descale):
            if scales is not None:
                queries[rows.start : rows.stop] *= for_each_head(scales, index)
        out_scale = 1.0 if v_descale is None else for_each_head(v_descale, index)
        if output_scale is not None:
            out_scale = out_scale / output_scale
        own = scoring
        if causal_flags is not None and (scoring.causal or max(scoring.left, scoring.right) >= 0):
            own = dataclasses.replace(scoring, causal=bool(causal_flags[index]))
        if mask_mod is not None:
            sequence = _with_mask(sequence, index, mask_mod, aux)
        attend_batch(queries, k, v, out, lse, [sequence], own, out_scale, sinks, lse_scale=1.0)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise CudaError(f"FlashAttention 4 requires {what}")


def _check_head_sizes(keys: int, values: int, itemsize: int) -> None:
    """Raise CudaError unless this GPU has a kernel for these head sizes."""
    if device.MAJOR == _HOPPER:
        exists = max(keys, values) <= 256 or keys == values == 512
    else:
        others = ((192, 128), (256, 256), (64, 512), (512, 512))
        exists = max(keys, values) <= 128 or (keys, values) in others
    is_aligned = keys * itemsize % 16 == values * itemsize % 16 == 0
    _require(exists and is_aligned, f"other head sizes than {keys} and {values} on this GPU")


def _output_dtype(q: Tensor, out: Tensor | None, is_quantized: bool) -> torch.dtype:
    """Return the type of the output. Only an H100 lets the caller choose it for fp8 queries."""
    if is_quantized:
        return torch.float8_e4m3fn
    if q.itemsize > 1:
        return q.dtype
    return out.dtype if out is not None and device.MAJOR == _HOPPER else torch.bfloat16


@library_kernel(f"{INTERFACE}._flash_attn_fwd")
def flash_attn_fwd(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    dynamic_causal: Tensor | None = None,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    aux_tensors: list[Tensor] | None = None,
    aux_tensor_leading_dims: Any = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    output_scale: Tensor | None = None,
    fp8_kv_dequant: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    **others: Any,
) -> tuple[Any, ...]:
    """Compute attention for a variable-length batch, and return the output and the log-sum-exp.

    Three more values follow, which only training needs. The log-sum-exp is [heads, tokens], or
    [tokens, heads] if `qv` is given.
    """
    is_fixed_length = cu_seqlens_q is None or (cu_seqlens_k is None and page_table is None)
    reject_arguments("FlashAttention 4", fixed_length_batch=is_fixed_length, **others)
    assert cu_seqlens_q is not None
    has_qv = qv is not None
    if q is None or k is None:
        q, k, qv = qv, v, None
    assert q is not None
    _require(fp8_kv_dequant or q.dtype == k.dtype == v.dtype, "one dtype for query, key and value")
    _check_head_sizes(q.shape[-1], v.shape[-1], v.itemsize)
    _require(dynamic_causal is None or device.MAJOR == _HOPPER, "an H100 for dynamic_causal")
    count = len(cu_seqlens_q) - 1
    for given in (page_table, seqused_k):
        _require(given is None or len(given) == count, f"a row for each of {count} sequences")
    shape = (*q.shape[:2], v.shape[-1])
    out = checked_buffer(out, q, shape, _output_dtype(q, out, output_scale is not None))
    lse = None
    if return_lse:
        lse = q.new_empty(shape[:2] if has_qv else shape[1::-1], dtype=torch.float32)
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    scale = softmax_scale or (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5
    scoring = Scoring(scale, causal, left, 0 if causal and left >= 0 else right, softcap or 0, True)
    # The real kernel applies a custom mask only if it has no causal mask or window to apply.
    has_own_mask = causal or max(left, right) >= 0
    launch_on_host(
        _attention,
        *(q, k, v, out, lse if lse is None or has_qv else lse.T, *(aux_tensors or ())),
        qv=qv,
        scoring=scoring,
        causal_flags=dynamic_causal,
        sinks=learnable_sink,
        mask_mod=None if has_own_mask else mask_mod,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        output_scale=output_scale,
        query_starts=cu_seqlens_q,
        key_starts=cu_seqlens_k,
        key_counts=seqused_k,
        table=page_table,
        selected=gather_kv_indices,
        selected_counts=gather_kv_valid_length,
        costly=True,
    )
    return out, lse, None, None, None
