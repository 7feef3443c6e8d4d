"""The quantized formats of the experts' weights and activations, as float32 CPU tensors."""

import torch
from torch import Tensor

from ..kernels import fp4
from ..kernels.cache import to_fp8
from ..kernels.fp8 import from_ue8m0

FP8_BLOCK = 128
_E4M3_MAX = 448.0


def round_to_fp8(values: Tensor) -> Tensor:
    """Return `values` rounded to E4M3. As on a GPU, a value that is too large saturates."""
    return to_fp8(values, torch.float8_e4m3fn).float()


def round_to_block_fp8(values: Tensor) -> Tensor:
    """Return `values` after quantization to E4M3 with one float32 scale for every 128 columns."""
    blocks = values.float().unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-10) / _E4M3_MAX
    return (round_to_fp8(blocks / scales) * scales).flatten(1)


def quantize_mxfp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 values, and the uint8 exponent that every 32 share, which is rounded up."""
    blocks = values.float().unflatten(-1, (-1, fp4.MXFP4_BLOCK))
    exponents = (blocks.abs().amax(-1) / _E4M3_MAX).log2().ceil().clamp(-127, 127)
    scaled = round_to_fp8(blocks * (-exponents).exp2()[..., None])
    return scaled.flatten(-2), (exponents + 127).to(torch.uint8)


def dequantize_mxfp8(values: Tensor, scales: Tensor) -> Tensor:
    """Return the values of an MXFP8 matrix with unswizzled scales."""
    return fp4.scale_blocks(values.float(), from_ue8m0(scales.view(torch.uint8)))


def dequantize_block_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    """Return the values of an E4M3 matrix that has one scale for each block of 128 by 128."""
    return fp4.scale_blocks(weight.float(), scales.repeat_interleave(FP8_BLOCK, 0)[: len(weight)])
