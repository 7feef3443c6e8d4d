"""FlashInfer's attention wrappers, which take a batch's layout in `plan` and compute in `run`.

vLLM's FLASHINFER backend falls back to them where TRTLLM-GEN and XQA do not apply, as for
non-causal attention, an fp8_e5m2 KV cache, and prefill on an H100.
"""

from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import as_kernel, launch_on_host
from ..errors import NoStandInError
from ..kernels.attention import Scoring
from ..paths_taken import code_paths
from .attention_batches import (
    Sequence,
    attend_batch,
    checked_buffer,
    keys_and_values,
    lse_buffer,
    query_rows,
)
from .registry import provides, reject_arguments

_ARGUMENTS_WITHOUT_EFFECT = (
    *("q_data_type", "kv_data_type", "data_type", "seq_lens", "block_tables"),
    *("fixed_split_size", "disable_split_kv"),
)

# vLLM pins FlashInfer's cache of index ranges if there is one. These wrappers have none.
provides("flashinfer.utils._cache_buf")(None)


@provides("flashinfer.page.get_seq_lens", "flashinfer.get_seq_lens")
def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Return each sequence's length, from cumulative block counts and the last blocks' lengths."""
    full_blocks = (kv_indptr.diff() - 1).clamp_min(0)
    return full_blocks * page_size + kv_last_page_len


@provides("flashinfer.utils.is_fa3_prefill_head_dim_supported")
def is_fa3_prefill_head_dim_supported(head_dim_qk: int, head_dim_vo: int) -> bool:
    return (head_dim_qk, head_dim_vo) in ((64, 64), (128, 128), (256, 256), (192, 128))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    query_starts: Tensor | None,
    length: int,
    block_starts: Tensor,
    blocks: Tensor,
    last_lengths: Tensor,
    scoring: Scoring,
    out_scale: float,
    sinks: Tensor | None,
) -> None:
    """Compute attention for sequences whose block numbers are concatenated in `blocks`.

    If `query_starts` is None, each sequence has `length` queries.
    """
    count = len(last_lengths)
    key_counts = get_seq_lens(block_starts, last_lengths, k.shape[1]).tolist()
    tables = (blocks[each.start : each.stop] for each in query_rows(block_starts, count, 0))
    sequences = map(Sequence, query_rows(query_starts, count, length), key_counts, tables)
    attend_batch(q, k, v, out, lse, sequences, scoring, out_scale, sinks)


class _PagedWrapper:
    """What the prefill and decode wrappers share. vLLM reads the underscored mask settings."""

    def __init__(self, workspace: Tensor, layout: str, backend: str) -> None:
        if backend not in ("auto", "fa2", "fa3"):
            raise NoStandInError.naming(f"FlashInfer's attention wrappers with backend {backend}")
        self.device, self._kv_layout = workspace.device, layout
        self._query_starts: Tensor | None = None
        self._queries_each = 1
        self._blocks: tuple[Tensor, ...] = ()
        """The cumulative block counts, the block numbers, and the lengths of the last blocks."""
        self._out_dtype: torch.dtype | None = None

    def set_scoring(
        self,
        causal: bool,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        pos_encoding_mode: str = "NONE",
        o_data_type: torch.dtype | None = None,
        **others: Any,
    ) -> None:
        """Keep the arguments of `plan` that decide the scores and the output's type."""
        for name in _ARGUMENTS_WITHOUT_EFFECT:
            others.pop(name, None)
        reject_arguments("FlashInfer's plan", pos_encoding_mode=pos_encoding_mode != "NONE")
        reject_arguments("FlashInfer's plan", **others)
        self._causal, self._sm_scale, self._window_left = causal, sm_scale, window_left
        self._logits_soft_cap = logits_soft_cap or 0.0
        self._out_dtype = o_data_type or self._out_dtype

    @as_kernel
    def _run(
        self,
        name: str,
        q: Tensor,
        paged_kv_cache: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        own_scale: float | None = None,
        own_sinks: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """Launch the planned attention of the wrapper `name`. `own_scale` replaces its scale."""
        code_paths.library_kernels.add(name)
        reject_arguments(f"{name}.run", **others)
        k, v = keys_and_values(paged_kv_cache, self._kv_layout)
        out = checked_buffer(out, q, (*q.shape[:2], v.shape[-1]), self._out_dtype or q.dtype)
        lse = lse_buffer(lse, return_lse, q)
        scale = (self._sm_scale or q.shape[-1] ** -0.5) * (q_scale or 1.0) * (k_scale or 1.0)
        scoring = Scoring(
            own_scale or scale,
            self._causal,
            self._window_left,
            softcap=self._logits_soft_cap,
            fa3_lse=True,
        )
        launch_on_host(
            _attention,
            *(q, k, v, out, lse, self._query_starts, self._queries_each, *self._blocks),
            scoring=scoring,
            out_scale=v_scale or 1.0,
            sinks=own_sinks,
            costly=True,
        )
        return (out, lse) if return_lse else out


_PREFILL = "flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper"
_DECODE = "flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper"
_WITH_SINKS = "flashinfer.BatchAttentionWithAttentionSinkWrapper"


@provides(_PREFILL, "flashinfer.BatchPrefillWithPagedKVCacheWrapper")
class BatchPrefillWithPagedKVCacheWrapper(_PagedWrapper):
    """Prefill attention over a paged KV cache."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", *, backend: str = "auto"
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        *,
        causal: bool = False,
        non_blocking: bool = True,
        **settings: Any,
    ) -> None:
        """Copy the batch's layout to the device. Tensors that are there already are not copied."""
        given = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        moved = tuple(each.to(self.device, non_blocking=non_blocking) for each in given)
        self._query_starts, self._blocks = moved[0], moved[1:]
        self.set_scoring(causal, **settings)

    def run(self, q: Tensor, paged_kv_cache: Any, *args: Any, **kwargs: Any) -> Any:
        reject_arguments(f"{_PREFILL}.run", args=args or None)
        return self._run(_PREFILL, q, paged_kv_cache, **kwargs)


@provides(_WITH_SINKS)
class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Prefill attention whose `run` takes the sinks and the scale as extra arguments."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        *,
        backend: str = "auto",
        **compile_options: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend=backend)

    def run(self, q: Tensor, paged_kv_cache: Any, *args: Any, **kwargs: Any) -> Any:
        sinks, scale = args
        return self._run(_WITH_SINKS, q, paged_kv_cache, own_sinks=sinks, own_scale=scale, **kwargs)


@provides(_DECODE, "flashinfer.BatchDecodeWithPagedKVCacheWrapper")
class BatchDecodeWithPagedKVCacheWrapper(_PagedWrapper):
    """Decode attention. For a CUDA graph, the batch's layout stays in the caller's buffers."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Any = None,
        paged_kv_indices_buffer: Any = None,
        paged_kv_last_page_len_buffer: Any = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend)
        self.is_cuda_graph_enabled = use_cuda_graph
        self._blocks = (
            paged_kv_indptr_buffer,
            paged_kv_indices_buffer,
            paged_kv_last_page_len_buffer,
        )

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        *,
        non_blocking: bool = True,
        **settings: Any,
    ) -> None:
        """Copy the batch's layout to the device, into the graph's buffers if there are any."""
        given = (indptr, indices, last_page_len)
        if self.is_cuda_graph_enabled:
            for buffer, values in zip(self._blocks, given, strict=True):
                buffer[: len(values)].copy_(values, non_blocking=non_blocking)
        else:
            self._blocks = tuple(each.to(self.device, non_blocking=non_blocking) for each in given)
        self.set_batch(len(last_page_len), **settings)

    def set_batch(self, count: int, q_len_per_req: int = 1, **settings: Any) -> None:
        """Keep the settings for `count` sequences. A graph's buffers must have that many."""
        if count != (fixed := len(self._blocks[2])):
            raise ValueError(f"this wrapper's CUDA graph has {fixed} sequences, not {count}")
        self._queries_each = q_len_per_req
        self.set_scoring(causal=True, **settings)

    def run(self, q: Tensor, paged_kv_cache: Any, **kwargs: Any) -> Any:
        return self._run(_DECODE, q, paged_kv_cache, **kwargs)


@provides("flashinfer.decode.fast_decode_plan")
def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    *,
    non_blocking: bool = True,
    **settings: Any,
) -> None:
    """Plan a CUDA graph's decode step, whose layout the caller has written to the buffers."""
    if not self.is_cuda_graph_enabled:
        raise NoStandInError.naming("fast_decode_plan without a CUDA graph")
    self.set_batch(len(last_page_len), **settings)
