"""Replaces the DeepGEMM, FlashInfer and CuTe DSL kernels that vLLM needs for some models.

Where vLLM has a torch or Triton equivalent for other GPUs, that equivalent runs instead.
"""

import os
from types import ModuleType
from typing import Any

from ..environment import has_kernel_libraries
from ..errors import NoStandInError
from ..kernels import deep_gemm, norms
from ..replacing import IfPresent, replace, returning, unimplemented, when_imported
from ..stubs import make_stub, provide_module

_COMPRESSOR = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
_MINIMAX = "vllm.models.minimax_m3.nvidia.ops"
_V41 = "vllm.models.deepseek_v41.nvidia.specialized_decode"
_ROUTER = "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"
_ALLREDUCE_WORKSPACE = "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"
_QUERY = "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"


def _compress_with_triton(compressor: ModuleType) -> None:
    """Run DeepSeek V4's KV compressor with vLLM's Triton kernel instead of the CuTe DSL one."""

    def compress(store_full_kv: bool, store_full_fp8: bool, **named: Any) -> None:
        if store_full_kv:
            raise NoStandInError.naming("DeepSeek V4's compressor with store_full_kv=True")
        named.pop("fp8_scale", None)  # This argument applies only with store_full_kv.
        compressor.compress_norm_rope_store_triton(**named)

    provide_module(_COMPRESSOR, _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress)


def _query_with_triton(kernels: ModuleType) -> None:
    """Make vLLM prepare DeepSeek V3.2's queries with Triton, by reporting no CuTe DSL support."""
    provide_module(_QUERY, fused_q_cutedsl=None, is_fused_q_cutedsl_supported=returning(False))


def _disable_cute_dsl_kernels() -> None:
    """Make vLLM's support checks for CuTe DSL kernels return False.

    The modules with those checks import the CuTe DSL, which the virtual GPU makes look uninstalled,
    so most are replaced with stubs.
    """
    unsupported = returning(False)
    scores = unimplemented("MiniMax-M3's CuTe DSL kernel for decode scores")
    provide_module(f"{_MINIMAX}.index_decode_score", minimax_m3_index_decode_score_cutedsl=scores)
    provide_module(f"{_MINIMAX}.dense_gemm1_mxfp8", can_fuse_gemm1=unsupported)
    provide_module(
        f"{_MINIMAX}.finalize_allreduce_norm",
        supports_fused_moe_finalize=unsupported,
        init_fused_moe_finalize=None,
    )
    provide_module(f"{_V41}.ampere.columns", supports_column_gathers=unsupported)
    when_imported(_V41, optional=True)(
        lambda module: replace(module, records_decode_metadata=IfPresent(unsupported))
    )
    when_imported("vllm.vllm_flash_attn.flash_attn_interface", optional=True)(
        lambda module: replace(module, FA4_AVAILABLE=IfPresent(False))
    )
    when_imported("vllm.models.qwen4_exp.nvidia.ops.hc", optional=True)(
        lambda module: replace(module, hc_up_gate_mix_small_m_supported=IfPresent(unsupported))
    )


def install() -> None:
    provide_module("deep_gemm", **deep_gemm.FUNCTIONS)
    # vLLM imports flashinfer.norm with no fallback, so the module has to exist.
    if not has_kernel_libraries():
        provide_module("flashinfer.norm", **norms.FLASHINFER_FUNCTIONS)
    provide_module(
        _ROUTER,
        bf16x3_router_gemm=lambda x, weight: x.float() @ weight.T,
        _SM90_BF16X3_ROUTER_GEMM_KERNEL=make_stub(
            "_SM90_BF16X3_ROUTER_GEMM_KERNEL", register_warmup=returning(None)
        ),
    )
    # Returning no workspace matches a machine whose GPUs have no peer-to-peer access.
    provide_module(_ALLREDUCE_WORKSPACE, get_allreduce_workspace=returning(None))
    # DeepGEMM's matmuls are turned off, as on a machine with no CUDA compiler.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
    when_imported("vllm.models.deepseek_v4.compressor", optional=True)(_compress_with_triton)
    when_imported("vllm.models.deepseek_v32.common.kernels", optional=True)(_query_with_triton)
    _disable_cute_dsl_kernels()
    when_imported("vllm.models.inkling2.nvidia.ops.linear", optional=True)(
        lambda module: replace(module, is_flashinfer_autotuning=IfPresent(returning(False)))
    )
