"""FlashInfer's gated RMS norms, which Muse Spark uses on a B200.

The real residual kernels take only the checkpoint's hidden size, 8192. These take any size, so that
a scaled-down model runs the same code in vLLM as the full-size model.
"""

from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..environment import gpu_model
from ..kernels.norms import normalised
from .registry import library_kernel, provides

_GATE_HEAD_SIZE = 64


def _supports(branch: Tensor, residual: Tensor, weights: list[Any], gates: list[Any]) -> bool:
    """Return True if the GPU, and the tensors' shapes and dtypes, suit the residual kernels."""
    row = branch.shape[1:]
    expected = [(branch, branch.shape, torch.bfloat16), (residual, branch.shape, torch.float32)]
    expected += [(weight, row, torch.bfloat16) for weight in weights if weight is not None]
    expected += [(gate, row, torch.float32) for gate in gates if isinstance(gate, Tensor)]
    return (gpu_model(), branch.dim()) == ("b200", 2) and all(
        (tensor.shape, tensor.dtype) == (shape, dtype) and tensor.is_cuda and tensor.is_contiguous()
        for tensor, shape, dtype in expected
    )


def _blend(
    out: Tensor,
    branch: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    alpha: Tensor | float,
    beta: Tensor,
    eps: float,
    gain_center: float,
) -> None:
    """Write `alpha * residual + beta * norm(branch)`. The weight applies before the norm."""
    scaled = branch if weight is None else branch * (weight.float() + gain_center)
    out.copy_(alpha * residual + beta * normalised(scaled, None, eps))


@provides("flashinfer.norm.supports_gated_residual_rmsnorm")
def supports_gated_residual_rmsnorm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    alpha: Tensor,
    beta: Tensor,
    *,
    enable_pdl: bool = True,
    backend: str = "auto",
) -> bool:
    return _supports(branch, residual, [weight], [alpha, beta])


@library_kernel("flashinfer.norm.gated_residual_rmsnorm")
def gated_residual_rmsnorm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    alpha: Tensor,
    beta: Tensor,
    eps: float = 1e-6,
    gain_center: float = 0.0,
    out: Tensor | None = None,
    *,
    enable_pdl: bool = True,
    backend: str = "auto",
) -> Tensor:
    out = torch.empty_like(residual) if out is None else out
    launch_on_host(_blend, out, branch, residual, weight, alpha, beta, eps, gain_center)
    return out


@provides("flashinfer.norm.supports_gated_residual_next_rmsnorm")
def supports_gated_residual_next_rmsnorm(
    branch: Tensor,
    residual: Tensor,
    next_weight: Tensor,
    alpha: Tensor | float,
    beta: Tensor,
    *,
    post_weight: Tensor | None = None,
    backend: str = "auto",
) -> bool:
    return _supports(branch, residual, [next_weight, post_weight], [alpha, beta])


def _next_norm(
    out: Tensor, wide_out: Tensor | None, x: Tensor, weight: Tensor, center: float, eps: float
) -> None:
    out.copy_(result := normalised(x, weight.float() + center, eps))
    if wide_out is not None:
        wide_out.copy_(result)


@library_kernel("flashinfer.norm.kernels.gated_residual_next_rmsnorm.run")
def run(
    branch: Tensor,
    residual: Tensor,
    alpha: Tensor,
    beta: Tensor,
    next_weight: Tensor,
    post_eps: float,
    next_eps: float,
    next_gain_center: float,
    residual_out: Tensor,
    ffn_input: Tensor,
    post_weight: Tensor | None = None,
    post_gain_center: float = 0.0,
    alpha_scalar: float | None = None,
    enable_pdl: bool = False,
    router_input: Tensor | None = None,
) -> None:
    gate = alpha if alpha_scalar is None else alpha_scalar
    launch_on_host(
        _blend, residual_out, branch, residual, post_weight, gate, beta, post_eps, post_gain_center
    )
    launch_on_host(
        _next_norm, ffn_input, router_input, residual_out, next_weight, next_gain_center, next_eps
    )


@library_kernel("flashinfer.norm.gated_residual_next_rmsnorm")
def gated_residual_next_rmsnorm(
    branch: Tensor,
    residual: Tensor,
    next_weight: Tensor,
    alpha: Tensor | float,
    beta: Tensor,
    post_eps: float = 1e-6,
    next_eps: float = 1e-6,
    next_gain_center: float = 0.0,
    residual_out: Tensor | None = None,
    ffn_input: Tensor | None = None,
    *,
    post_weight: Tensor | None = None,
    post_gain_center: float = 0.0,
    enable_pdl: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    stream = torch.empty_like(residual) if residual_out is None else residual_out
    out = torch.empty_like(branch) if ffn_input is None else ffn_input
    launch_on_host(
        _blend, stream, branch, residual, post_weight, alpha, beta, post_eps, post_gain_center
    )
    launch_on_host(_next_norm, out, None, stream, next_weight, next_gain_center, next_eps)
    return stream, out


@provides("flashinfer.norm.supports_rmsnorm_sigmoid_gate")
def supports_rmsnorm_sigmoid_gate(
    dtype: torch.dtype,
    head_dim: int,
    device: torch.device | str | None = None,
    *,
    backend: str = "auto",
    enable_pdl: bool = True,
) -> bool:
    return (gpu_model(), dtype, head_dim) == ("b200", torch.bfloat16, _GATE_HEAD_SIZE)


def _norm_and_gate(x: Tensor, gate: Tensor, eps: float) -> None:
    x.copy_(normalised(x, None, eps) * gate.float().sigmoid())


@library_kernel("flashinfer.norm.rmsnorm_sigmoid_gate")
def rmsnorm_sigmoid_gate(
    input: Tensor,
    gate: Tensor,
    eps: float = 1e-5,
    *,
    enable_pdl: bool = True,
    backend: str = "auto",
) -> None:
    launch_on_host(_norm_and_gate, input, gate, eps)
