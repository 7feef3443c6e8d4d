"""FlashInfer's dense fp8 matmuls, computed in float32."""

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels.fp8 import dequantized, quantize
from .registry import library_kernel

_BLOCK = 128


def _block_scaled_gemm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor | None, b_scales: Tensor
) -> None:
    """Write `a @ b.T` to `out`. If `a` has no scales, it is first quantized in groups of 128."""
    if a_scales is None:
        unquantized, a = a, torch.empty(a.shape, dtype=b.dtype)
        a_scales = b_scales.new_empty(len(a), a.shape[1] // _BLOCK)
        quantize(a, unquantized, a_scales, _BLOCK)
    out.copy_(dequantized(a, a_scales) @ dequantized(b, b_scales).T)


@library_kernel("flashinfer.gemm.fp8_blockscale_gemm_sm90")
def fp8_blockscale_gemm_sm90(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Quantize `input`, and return its product with the transpose of the block-scaled `weight`."""
    if input_scale is not None or weight_scale is None:
        raise NoStandInError.naming("fp8_blockscale_gemm_sm90, except for bfloat16 times fp8,")
    if out is None:
        out = input.new_empty((len(input), len(weight)), dtype=out_dtype or torch.bfloat16)
    launch_on_host(_block_scaled_gemm, out, input, weight, None, weight_scale, costly=True)
    return out


@library_kernel("flashinfer.gemm.gemm_fp8_nt_groupwise")
def gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, _BLOCK, _BLOCK),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "cutlass",
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `a @ b.T`. `a_scale` is [m, k / 128], and `b_scale` is [k / 128, n / 128]."""
    if backend != "trtllm" or scale_granularity_mnk != (1, _BLOCK, _BLOCK):
        raise NoStandInError.naming("gemm_fp8_nt_groupwise, except in TensorRT-LLM's layout,")
    if out is None:
        out = a.new_empty((len(a), len(b)), dtype=out_dtype or torch.bfloat16)
    launch_on_host(_block_scaled_gemm, out, a, b, a_scale, b_scale.T, costly=True)
    return out


@library_kernel("flashinfer.gemm.bmm_fp8", "flashinfer.bmm_fp8")
def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "cublas",
    *,
    batch_invariant: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Return the batched product `A @ B` of fp8 tensors that have one scale each."""
    if bias is not None:
        raise NoStandInError.naming("bmm_fp8 with a bias")

    def bmm(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> None:
        out.copy_(a.float() @ b.float() * a_scale * b_scale)

    out = A.new_empty((*A.shape[:2], B.shape[2]), dtype=dtype) if out is None else out
    launch_on_host(bmm, out, A, B, A_scale, B_scale, costly=True)
    return out
