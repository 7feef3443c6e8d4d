"""Kernels that quantize activations to fp8, and scaled fp8 matmuls computed in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from .cache import to_fp8
from .norms import normalised
from .registry import kernel


def _quantize(
    out: Tensor,
    x: Tensor,
    scales: Tensor,
    group: int,
    upper_bound: Tensor | None = None,
    lower_bound: float = 1e-10,
    power_of_two: bool = False,
) -> None:
    """Quantize `x` to fp8 in `out`, and write one scale for every `group` consecutive elements.

    A scale maps the group's largest magnitude, clamped between `lower_bound` and `upper_bound`, to
    the largest fp8 value. `power_of_two` rounds each scale up to a power of two.
    """
    groups = x.float().reshape(-1, group)
    largest = groups.abs().amax(1, keepdim=True).clamp_min(lower_bound)
    found = (largest if upper_bound is None else largest.minimum(upper_bound)) / torch.finfo(
        out.dtype
    ).max
    found = found.log2().ceil().exp2() if power_of_two else found
    out[: len(x)] = to_fp8(groups / found, out.dtype).view(x.shape)
    own = scales if scales.numel() == 1 else scales[: len(x)]
    own.copy_(found.view(own.shape))


@kernel("_C::per_token_group_fp8_quant")
def _per_token_group_fp8_quant(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    group: int,
    lower_bound: float,
    low: float,
    high: float,
    power_of_two: bool,
    *unused: bool,
) -> None:
    _quantize(out, x, scales, group, None, lower_bound, power_of_two)


@kernel("_C::dynamic_scaled_fp8_quant")
def _dynamic_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    _quantize(out, x, scale, x.numel())


@kernel("_C::dynamic_per_token_scaled_fp8_quant")
def _dynamic_per_token_scaled_fp8_quant(
    out: Tensor, x: Tensor, scales: Tensor, upper_bound: Tensor | None
) -> None:
    _quantize(out, x, scales, x.shape[-1], upper_bound)


@kernel("_C::rms_norm_per_block_quant")
def _rms_norm_per_block_quant(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    epsilon: float,
    upper_bound: Tensor | None,
    residual: Tensor | None,
    group: int,
    *unused: bool,
) -> None:
    summed = x if residual is None else residual.copy_(x.float() + residual)
    _quantize(out, normalised(summed, weight, epsilon), scales, group, upper_bound)


@kernel("_C::silu_and_mul_per_block_quant")
def _silu_and_mul_per_block_quant(
    out: Tensor,
    x: Tensor,
    scales: Tensor,
    group: int,
    upper_bound: Tensor | None = None,
    *unused: bool,
) -> None:
    gate, up = x.float().chunk(2, -1)
    _quantize(out, functional.silu(gate) * up, scales, group, upper_bound)


def _dequantized(matrix: Tensor, scales: Tensor) -> Tensor:
    """Return the quantized `matrix` multiplied by `scales`, in float32.

    In each of the two dimensions, `scales` has one value in all, one for each index of `matrix`, or
    one for every 128 indices.
    """
    scales = scales.view(1, 1) if scales.numel() == 1 else scales
    for side, size in enumerate(matrix.shape):
        if 1 < scales.shape[side] < size:
            scales = scales.repeat_interleave(128, side)
    return matrix.float() * scales[: matrix.shape[0], : matrix.shape[1]]


@kernel("_C::cutlass_scaled_mm")
def _scaled_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    b_scales = b_scales.view(1, -1) if b_scales.numel() == b.shape[1] else b_scales
    product = _dequantized(a, a_scales) @ _dequantized(b, b_scales)
    out.copy_(product if bias is None else product + bias)
