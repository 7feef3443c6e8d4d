"""The CPU implementation of FlashInfer's MXFP8 quantization kernel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels import fp4
from .moe_formats import quantize_mxfp8
from .registry import library_kernel


@library_kernel(
    "flashinfer.mxfp8_quantize", "flashinfer.quantization.fp8_quantization.mxfp8_quantize"
)
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `input` in E4M3, padded with zeros to `alignment` columns, and its flat scales."""

    def quantize(out: Tensor, out_scales: Tensor, x: Tensor) -> None:
        values, scales = quantize_mxfp8(functional.pad(x.flatten(0, -2), (0, padding)))
        out.copy_(values)
        out_scales.copy_((fp4.swizzle(scales) if is_sf_swizzled_layout else scales).flatten())

    if sf_swizzle_layout is not None:
        raise NoStandInError.naming("flashinfer.mxfp8_quantize with sf_swizzle_layout")
    padding = -input.shape[-1] % alignment
    rows, columns = math.prod(input.shape[:-1]), input.shape[-1] + padding
    shape = (rows, columns // fp4.MXFP4_BLOCK)
    out = input.new_empty((rows, columns), dtype=torch.float8_e4m3fn)
    size = math.prod(fp4.swizzled_shape(*shape) if is_sf_swizzled_layout else shape)
    out_scales = input.new_empty(size, dtype=torch.uint8)
    launch_on_host(quantize, out, out_scales, input)
    return out, out_scales
