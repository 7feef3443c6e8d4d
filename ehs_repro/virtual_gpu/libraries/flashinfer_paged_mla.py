"""FlashInfer's `BatchMLAPagedAttentionWrapper`, which runs sparse MLA on an H100.

vLLM makes each query a request of its own, whose pages are the selected keys. It plans for more
keys than there are, and then shortens each work item in FlashInfer's private workspace. So the plan
is kept in that workspace here too, under FlashInfer's private names.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import as_kernel, launch_on_host
from ..errors import NoStandInError
from ..kernels.attention import Scoring, attend, paged_rows
from ..paths_taken import code_paths
from ..replacing import returning
from .registry import provides

_NAME = "flashinfer.mla.BatchMLAPagedAttentionWrapper"
_PLAN_INFO_LENGTH = 18
_ARRAYS = {"q_indptr": 2, "kv_indptr": 3, "kv_start": 13, "kv_end": 14, "work_indptr": 15}
"""The workspace's arrays in order, each with the index of its byte offset in `MLAPlanInfo`."""

# This function checks that the work items fit in the workspace, which is always so here.
provides("flashinfer.mla._batch_mla._backends._fa_common._validate_fa_plan_workload")(
    returning(None)
)


@as_kernel
def _plan(
    float_workspace: Tensor,
    workspace: Tensor,
    pinned_workspace: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_len_arr: Tensor,
    num_heads: int,
    head_dim_ckv: int,
    causal: bool,
) -> tuple[list[int], int]:
    """Write one work item for each query to `workspace`. Return `MLAPlanInfo` and a size."""
    query_counts = qo_indptr.diff()
    if (query_counts > 1).any():
        raise NoStandInError.naming(f"{_NAME} with several queries in a request")
    requests = query_counts.nonzero().flatten()
    arrays = torch.zeros_like(workspace, device="cpu").view(len(_ARRAYS), -1)
    queries, first_pages, _, ends, work_bounds = arrays
    for array, values in ((queries, qo_indptr), (first_pages, kv_indptr), (ends, kv_len_arr)):
        array[: len(requests)] = values[requests]
    work_bounds[1] = len(requests)
    workspace.copy_(arrays.flatten().pin_memory(), non_blocking=True)
    info = [1, 1] + [0] * (_PLAN_INFO_LENGTH - 2)
    for number, index in enumerate(_ARRAYS.values()):
        info[index] = number * queries.nbytes
    return info, workspace.nbytes


def _attend_to_pages(
    out: Tensor, workspace: Tensor, pages: Tensor, *inputs: Tensor, scales: tuple[float, ...]
) -> None:
    """Run the work items in `workspace`. Rows of `out` that have no work item are not written."""
    q_nope, q_pe, latents, rotary = inputs
    softmax_scale, latent_scale, rotary_scale = scales
    *items, work_bounds = workspace.view(len(_ARRAYS), -1).tolist()
    for row, first_page, start, end in list(zip(*items, strict=True))[: work_bounds[1]]:
        values = paged_rows(latents, pages[first_page:], start, end).float() * latent_scale
        rest = paged_rows(rotary, pages[first_page:], start, end).float() * rotary_scale
        q, keys = torch.cat([q_nope[row], q_pe[row]], 1), torch.cat([values, rest], 1)
        scoring = Scoring(softmax_scale, causal=False)
        out[row] = attend(q[None], keys[:, None], values[:, None], 0, scoring)[0][0]


@provides(_NAME)
class BatchMLAPagedAttentionWrapper:
    """MLA over a paged cache, for one query per request, with buffers that a CUDA graph can use."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Any = None,
        kv_indptr: Any = None,
        kv_indices: Any = None,
        kv_len_arr: Any = None,
        backend: str = "auto",
    ) -> None:
        if not use_cuda_graph:
            raise NoStandInError.naming(f"{_NAME} without use_cuda_graph")
        self._float_workspace = float_workspace_buffer
        self._buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
    ) -> None:
        arrays = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        for buffer, values in zip(self._buffers, arrays, strict=True):
            buffer[: len(values)].copy_(values, non_blocking=True)
        if not hasattr(self, "_planned_backend"):
            bounds = self._buffers[0]
            self._planned_backend = SimpleNamespace(
                _cached_module=SimpleNamespace(plan_with_staged_workspace_bytes=_plan),
                _int_workspace_buffer=bounds.new_empty(len(_ARRAYS) * len(bounds)),
                _pin_memory_int_workspace_buffer=None,
                _qo_indptr_buf=bounds,
            )
        self._scale = sm_scale
        self._plan_info, _ = _plan(
            self._float_workspace,
            self._planned_backend._int_workspace_buffer,
            self._planned_backend._pin_memory_int_workspace_buffer,
            qo_indptr.cpu(),
            kv_indptr.cpu(),
            kv_len_arr.cpu(),
            num_heads,
            head_dim_ckv,
            causal,
        )

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Tensor:
        """Run the planned attention. vLLM looks for `ckv_scale_arr` in this method's signature."""
        if ckv_scale_arr is not None:
            raise NoStandInError.naming(f"{_NAME} with ckv_scale_arr")
        out = torch.empty_like(q_nope) if out is None else out
        plan = self._planned_backend._int_workspace_buffer, self._buffers[2]
        scales = self._scale, ckv_scale or 1.0, kpe_scale or 1.0
        inputs = q_nope, q_pe, ckv_cache, kpe_cache
        code_paths.library_kernels.add(_NAME)
        as_kernel(launch_on_host)(_attend_to_pages, out, *plan, *inputs, scales=scales, costly=True)
        return out
