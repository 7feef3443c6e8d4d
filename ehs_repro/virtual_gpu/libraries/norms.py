"""FlashInfer's RMS norms and rotary embedding.

The `fused_add` norms overwrite both the input and the residual, as on a GPU.
"""

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..kernels.norms import normalised
from ..kernels.rotary import rotate
from .registry import library_kernel


def _norm(out: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float) -> None:
    out.copy_(normalised(x, weight.float() + offset, eps))


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, offset: float, eps: float) -> None:
    # FlashInfer normalizes the float32 sum, and not the rounded one that it stores.
    total = x.float() + residual
    residual.copy_(total)
    _norm(x, total, weight, offset, eps)


@library_kernel("flashinfer.norm.rmsnorm", "flashinfer.rmsnorm")
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    out = torch.empty_like(input) if out is None else out
    launch_on_host(_norm, out, input, weight, 0.0, eps)
    return out


@library_kernel("flashinfer.norm.gemma_rmsnorm", "flashinfer.gemma_rmsnorm")
def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    out = torch.empty_like(input) if out is None else out
    launch_on_host(_norm, out, input, weight, 1.0, eps)
    return out


@library_kernel("flashinfer.norm.fused_add_rmsnorm", "flashinfer.fused_add_rmsnorm")
def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    launch_on_host(_add_and_norm, input, residual, weight, 0.0, eps)


@library_kernel("flashinfer.norm.gemma_fused_add_rmsnorm", "flashinfer.gemma_fused_add_rmsnorm")
def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    launch_on_host(_add_and_norm, input, residual, weight, 1.0, eps)


@library_kernel("flashinfer.rope.apply_rope_with_cos_sin_cache_inplace")
def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    if cos_sin_cache.dtype != torch.float32:
        raise ValueError("cos_sin_cache should be float32")
    query, key = (each.view(len(each), -1, head_size) for each in (query, key))
    launch_on_host(rotate, positions, query, key, head_size, cos_sin_cache, is_neox)
