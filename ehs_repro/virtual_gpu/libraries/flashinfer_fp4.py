"""CPU implementations of FlashInfer's FP4 quantization kernels and dense matmuls."""

import math
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels import fp4
from .registry import library_kernel, provides

_MODULES = ("flashinfer", "flashinfer.fp4_quantization", "flashinfer.quantization.fp4_quantization")


def _exported(*names: str) -> list[str]:
    """Return the dotted names under which FlashInfer exports these quantization functions."""
    return [f"{module}.{name}" for name in names for module in _MODULES]


@library_kernel(*_exported("fp4_quantize"))
def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `input` as packed NVFP4 or MXFP4 codes, and their block scales as a uint8 matrix."""

    def quantize(out: Tensor, out_scales: Tensor, x: Tensor, outer: Tensor | None) -> None:
        x = x.flatten(0, -2)
        if sf_use_ue8m0:
            packed, scales = fp4.quantize_mxfp4(x)
        else:
            factor = torch.ones(1, 1) if outer is None else outer.float().reshape(-1, 1)
            packed, scales = fp4.quantize_nvfp4(
                x, 1 / factor if is_global_scale_inversed else factor
            )
        out.copy_(packed.view(out.shape))
        out_scales.copy_(fp4.swizzle(scales, tile_rows) if is_sf_swizzled_layout else scales)

    if sf_vec_size != (fp4.MXFP4_BLOCK if sf_use_ue8m0 else fp4.NVFP4_BLOCK) or nvfp4_4over6:
        raise NoStandInError.naming("flashinfer.fp4_quantize to other than plain NVFP4 or MXFP4")
    if input.stride(-2) == 1:
        raise NoStandInError.naming("flashinfer.fp4_quantize of a column-major matrix")
    tile_rows = 8 if is_sf_8x4_layout else 128
    shape = (math.prod(input.shape[:-1]), input.shape[-1] // sf_vec_size)
    if is_sf_swizzled_layout:
        shape = fp4.swizzled_shape(*shape, tile_rows)
    out = input.new_empty((*input.shape[:-1], input.shape[-1] // 2), dtype=torch.uint8)
    out_scales = input.new_empty(shape, dtype=torch.uint8)
    launch_on_host(quantize, out, out_scales, input, global_scale)
    return out, out_scales


@library_kernel(*_exported("block_scale_interleave", "nvfp4_block_scale_interleave"))
def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the block scales of one matrix, or of one per expert, swizzled and flattened."""

    def interleave(out: Tensor, scales: Tensor) -> None:
        out.copy_(fp4.swizzle(scales).flatten())

    if unswizzled_sf.dtype not in (torch.uint8, torch.bfloat16):
        raise AssertionError(f"Block scales must be uint8 or bfloat16, not {unswizzled_sf.dtype}.")
    *experts, rows, columns = unswizzled_sf.shape
    if out is None:
        out = unswizzled_sf.new_empty(math.prod((*experts, *fp4.swizzled_shape(rows, columns))))
    launch_on_host(interleave, out, unswizzled_sf)
    return out


@library_kernel("flashinfer.mm_fp4", "flashinfer.gemm.mm_fp4")
def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `alpha * a @ b` for two FP4 matrices with swizzled block scales.

    `b` and `b_descale` are transposed views. `alpha` has one element, or one for each row of `a`.
    """

    def fp4_gemm(out: Tensor, a: Tensor, b: Tensor, *scales: Any) -> None:
        a_scales, b_scales, alpha = scales
        rows = fp4.dequantize_swizzled(a, a_scales, block_size, 8 if use_8x4_sf_layout else 128)
        product = rows @ fp4.dequantize_swizzled(b.T, b_scales.T, block_size).T
        out.copy_(product if alpha is None else product * alpha.reshape(-1, 1))

    if backend == "trtllm":
        raise NoStandInError.naming("flashinfer.mm_fp4 with TensorRT-LLM's shuffled weights")
    if block_size != (fp4.NVFP4_BLOCK if use_nvfp4 else fp4.MXFP4_BLOCK):
        raise ValueError(f"A block size of {block_size} does not fit use_nvfp4={use_nvfp4}.")
    out = a.new_empty((len(a), b.shape[1]), dtype=out_dtype) if out is None else out
    launch_on_host(fp4_gemm, out, a, b, a_descale, b_descale, alpha, costly=True)
    return out


@provides("flashinfer.prepare_bf16_fp4_weights", "flashinfer.gemm.prepare_bf16_fp4_weights")
def prepare_bf16_fp4_weights(
    b: Tensor, b_descale: Tensor, alpha: Tensor | None = None, *, backend: str, block_size: int = 16
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the weights without repacking them, since only `mm_bf16_fp4` reads the result."""
    return b, b_descale, alpha


@library_kernel("flashinfer.mm_bf16_fp4", "flashinfer.gemm.mm_bf16_fp4")
def mm_bf16_fp4(
    a: Tensor,
    b: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    *,
    backend: str,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    block_size: int = 16,
    enable_pdl: bool = True,
) -> Tensor:
    """Return `alpha * a @ b.T`, for bfloat16 activations `a` and NVFP4 weights `b`."""

    def weight_only_gemm(out: Tensor, a: Tensor, b: Tensor, scales: Tensor, alpha: Any) -> None:
        product = a.float() @ fp4.dequantize_swizzled(b, scales, fp4.NVFP4_BLOCK).T
        out.copy_(product if alpha is None else product * alpha)

    if a.dtype != torch.bfloat16 or block_size != fp4.NVFP4_BLOCK:
        raise NoStandInError.naming(
            f"flashinfer.mm_bf16_fp4 of {a.dtype} in blocks of {block_size}"
        )
    out = a.new_empty((len(a), len(b)), dtype=out_dtype) if out is None else out
    launch_on_host(weight_only_gemm, out, a, b, b_descale, alpha, costly=True)
    return out
