"""Replaces the CuTe DSL matmuls that compute an MoE router's logits on an H100 and a B200."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..environment import has_kernel_libraries
from ..replacing import IfPresent, replace, returning, when_imported
from ..stubs import make_stub, provide_module

_LOW_LATENCY = "vllm.model_executor.kernels.linear.cute_dsl"
_BF16X3 = "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm"


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float().T


def _multiply(
    kernel: Any, x: Tensor, weight: Tensor, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    kernel._validate_inputs(x, weight, output_dtype)
    return _logits(x, weight).to(output_dtype)


def _replace_kernel(class_name: str, module: ModuleType) -> None:
    kernel = getattr(module, class_name, None)
    if hasattr(kernel, "_validate_inputs"):
        replace(module, is_available=returning(True))
        replace(kernel, __call__=_multiply, compile=IfPresent(returning(None)))


def install() -> None:
    provide_module(f"{_BF16X3}_sm100", bf16x3_router_gemm=_logits)
    provide_module(
        f"{_BF16X3}_sm90",
        bf16x3_router_gemm=_logits,
        _SM90_BF16X3_ROUTER_GEMM_KERNEL=make_stub(
            "_SM90_BF16X3_ROUTER_GEMM_KERNEL", register_warmup=returning(None)
        ),
    )
    if has_kernel_libraries():
        for module, class_name in (("ll_bf16", "LLBf16Gemm"), ("ll_fp32w", "LLFp32WGemm")):
            when_imported(f"{_LOW_LATENCY}.{module}", optional=True)(
                functools.partial(_replace_kernel, class_name)
            )
