"""Replaces or turns off the FlashInfer and CuTe DSL kernels that vLLM needs for some models.

Where a kernel is turned off, vLLM runs its own torch or Triton equivalent for other GPUs, and the
kernel is recorded as not exercised.
"""

import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..environment import gpu_model, has_kernel_libraries
from ..kernels import norms
from ..paths_taken import denied
from ..replacing import IfPresent, replace, returning, when_imported
from ..stubs import provide_module
from .packages import denying

_CUTE_DSL_GEMMS = "vllm.model_executor.kernels.linear.cute_dsl"
_MINIMAX = "vllm.models.minimax_m3.nvidia.ops"
_ALLREDUCE_WORKSPACE = "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"


def _is_on_several_b200s(vllm_config: Any, **other: Any) -> bool:
    return gpu_model() == "b200" and vllm_config.parallel_config.tensor_parallel_size > 1


def _is_mxfp8_on_a_b200(gate_up_proj: Any, *other: Any) -> bool:
    method = getattr(gate_up_proj, "scheme", gate_up_proj.quant_method)
    return gpu_model() == "b200" and "Mxfp8" in type(getattr(method, "kernel", None)).__name__


def _no_allreduce_workspace(**settings: Any) -> None:
    """Return no workspace, as on a machine whose GPUs have no peer-to-peer access."""
    denied("MiniMax's fused all-reduce and QK norm")


def _disable_minimax_kernels() -> None:
    """Replace the modules of MiniMax's kernels, which import the CuTe DSL or call the driver."""
    provide_module(
        f"{_MINIMAX}.dense_gemm1_mxfp8",
        can_fuse_gemm1=denying(
            "MiniMax-M3's fused MXFP8 matmul and activation", _is_mxfp8_on_a_b200
        ),
    )
    provide_module(
        f"{_MINIMAX}.finalize_allreduce_norm",
        supports_fused_moe_finalize=denying(
            "MiniMax-M3's fused MoE output, all-reduce and norm", _is_on_several_b200s
        ),
        init_fused_moe_finalize=None,
    )
    provide_module(_ALLREDUCE_WORKSPACE, get_allreduce_workspace=_no_allreduce_workspace)


def _disable_qwen4_mix(module: ModuleType) -> None:
    name = "hc_up_gate_mix_small_m_supported"
    check = denying("Qwen4's CuTe DSL kernel for hyper-connections", getattr(module, name, None))
    replace(module, **{name: IfPresent(check)})


def _skinny_gemm(
    kernel: Any, a: Tensor, b: Tensor, config: Any = None, residual: Tensor | None = None
) -> Tensor:
    product = a.float() @ b.float().T
    return (product if residual is None else product + residual).to(a.dtype)


def _replace_skinny_gemm(module: ModuleType) -> None:
    """Replace the matmul for small batches, which vLLM uses for weights of certain shapes."""
    if kernel := getattr(module, "shape_dynamic_skinny_gemm", None):
        replace(type(kernel), __call__=_skinny_gemm, is_available=staticmethod(returning(True)))


def _qk_norm(x: Tensor, head_dim: int, eps: float = 1e-5, scale: float = 1.0) -> Tensor:
    heads = norms.normalised(x.unflatten(1, (-1, head_dim)), None, eps)
    return (heads * scale).flatten(1).to(x.dtype)


def _replace_muse_spark_qk_norm(module: ModuleType) -> None:
    def supports(dtype: torch.dtype, head_dim: int) -> bool:
        return dtype in (torch.float16, torch.bfloat16) and head_dim in (64, 128, 256)

    replace(module, qk_norm=_qk_norm, supports_qk_norm=supports)


def _turn_off_on_an_l40s() -> None:
    # vLLM imports flashinfer.norm with no fallback, so the module has to exist.
    provide_module("flashinfer.norm", **norms.FLASHINFER_FUNCTIONS)
    when_imported("vllm.vllm_flash_attn.flash_attn_interface", optional=True)(
        lambda module: replace(module, FA4_AVAILABLE=IfPresent(False))
    )
    when_imported("vllm.models.inkling2.nvidia.ops.linear", optional=True)(
        lambda module: replace(module, is_flashinfer_autotuning=IfPresent(returning(False)))
    )


def install() -> None:
    if has_kernel_libraries():
        when_imported(f"{_CUTE_DSL_GEMMS}.skinny_gemm", optional=True)(_replace_skinny_gemm)
    else:
        _turn_off_on_an_l40s()
    if gpu_model() != "b200":
        # Only a B200 can use this kernel, but vLLM imports the CuTe DSL before it checks the GPU.
        os.environ.setdefault("VLLM_KIMI_K3_GEMM_AR", "0")
    _disable_minimax_kernels()
    provide_module(
        f"{_CUTE_DSL_GEMMS}.gemm_rs_ar",
        maybe_init_gemm_rs_ar=denying(
            "the CuTe DSL matmul that is fused with a collective", _is_on_several_b200s
        ),
    )
    when_imported("vllm.models.qwen4_exp.nvidia.ops.hc", optional=True)(_disable_qwen4_mix)
    when_imported("vllm.models.muse_spark.nvidia.ops.cute_dsl.qk_norm", optional=True)(
        _replace_muse_spark_qk_norm
    )
