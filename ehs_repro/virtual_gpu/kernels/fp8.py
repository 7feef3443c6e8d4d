"""Kernels that quantize activations to fp8, and scaled fp8 matmuls computed in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import NoStandInError
from .activations import silu_and_mul
from .cache import to_fp8
from .norms import normalised
from .registry import kernel

_EXPONENT_BIAS = 127


def from_ue8m0(exponents: Tensor) -> Tensor:
    """Return the float32 scales that UE8M0 bytes encode. Each byte is a biased exponent.

    `exponents` may also hold int32 words, each of which packs four consecutive bytes.
    """
    if exponents.dtype == torch.int32:
        exponents = (exponents[..., None] >> torch.arange(0, 32, 8) & 0xFF).flatten(-2)
    return (exponents.float() - _EXPONENT_BIAS).exp2()


def to_packed_ue8m0(scales: Tensor) -> Tensor:
    """Pack the exponents of float32 scales into int32 words, four along the last dimension.

    The unused bytes of a row's last word are zero.
    """
    exponents = functional.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[-1] % 4))
    return (exponents.unflatten(-1, (-1, 4)) << torch.arange(0, 32, 8)).sum(-1).int()


def quantize(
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
    if not out.is_floating_point():
        raise NoStandInError.naming("the quantization of activations to int8")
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
    quantize(out, x, scales, group, None, lower_bound, power_of_two)


@kernel("_C::per_token_group_fp8_quant_packed")
def _per_token_group_fp8_quant_packed(
    x: Tensor, out: Tensor, packed: Tensor, group: int, lower_bound: float, low: float, high: float
) -> None:
    """Quantize `x` with power-of-two scales, and write them to `packed` as DeepGEMM reads them.

    `packed` is column-major, and its columns are padded to a multiple of four rows. The padding is
    zeroed, and so are the matching rows of `out`, if it has them.
    """
    x, out = x.view(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    scales = torch.empty(len(x), x.shape[1] // group, dtype=torch.float32)
    quantize(out, x, scales, group, None, max(lower_bound, 1e-10 * high), power_of_two=True)
    padded_rows = len(x) + -len(x) % 4
    out.view(torch.uint8)[len(x) : padded_rows] = 0
    packed.as_strided([(packed.shape[1] - 1) * padded_rows + len(x)], [1]).zero_()
    packed.copy_(to_packed_ue8m0(scales))


@kernel("_C::dynamic_scaled_fp8_quant")
def _dynamic_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    quantize(out, x, scale, x.numel())


@kernel("_C::dynamic_per_token_scaled_fp8_quant")
def _dynamic_per_token_scaled_fp8_quant(
    out: Tensor, x: Tensor, scales: Tensor, upper_bound: Tensor | None
) -> None:
    quantize(out, x, scales, x.shape[-1], upper_bound)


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
    quantize(out, normalised(summed, weight, epsilon), scales, group, upper_bound)


@kernel("_C::rms_norm_dynamic_per_token_quant")
def _rms_norm_dynamic_per_token_quant(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    epsilon: float,
    upper_bound: Tensor | None,
    residual: Tensor | None,
) -> None:
    _rms_norm_per_block_quant(out, x, weight, scales, epsilon, upper_bound, residual, x.shape[-1])


@kernel("_C::rms_norm_static_fp8_quant")
def _rms_norm_static_fp8_quant(
    out: Tensor, x: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    out.copy_(to_fp8(normalised(x, weight, epsilon) / scale, out.dtype))


@kernel("_C::fused_add_rms_norm_static_fp8_quant")
def _fused_add_rms_norm_static_fp8_quant(
    out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """Add `x` to `residual` in place, and quantize the sum's norm. `x` is not overwritten."""
    _rms_norm_static_fp8_quant(out, residual.add_(x), weight, scale, epsilon)


@kernel("_C::silu_and_mul_quant")
def _silu_and_mul_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    out.copy_(to_fp8(silu_and_mul(x).float() / scale, out.dtype))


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
    quantize(out, functional.silu(gate) * up, scales, group, upper_bound)


def dequantized(matrix: Tensor, scales: Tensor) -> Tensor:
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
    product = dequantized(a, a_scales) @ dequantized(b, b_scales)
    out.copy_(product if bias is None else product + bias)
