"""RMS norm kernels.

As on a GPU, the fused variant overwrites both of its inputs, so any code that kept a reference to
either tensor sees the new values.
"""

import torch
from torch import Tensor

from ..cuda.launches import as_kernel, launch_on_host
from .registry import kernel


def normalised(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Return `x` RMS-normalized over its last dimension and multiplied by `weight`, in float32."""
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    if weight is None:
        return scaled
    # A 2-D weight has one row for each index of the first dimension of `x`.
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    return scaled * weight


@kernel("_C::rms_norm")
def _rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    out.copy_(normalised(x, weight, epsilon))


@kernel("_C::fused_add_rms_norm")
def _fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    x.copy_(normalised(residual.add_(x), weight, epsilon))


def _gemma_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    launch_on_host(_rms_norm, out := torch.empty_like(x), x, weight.float() + 1, eps)
    return out


def _gemma_fused_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> None:
    launch_on_host(_fused_add_rms_norm, x, residual, weight.float() + 1, eps)


FLASHINFER_FUNCTIONS = {
    "gemma_rmsnorm": as_kernel(_gemma_rmsnorm),
    "gemma_fused_add_rmsnorm": as_kernel(_gemma_fused_add_rmsnorm),
}
"""CPU implementations for `flashinfer.norm`. Gemma's norms multiply by `weight + 1`."""
