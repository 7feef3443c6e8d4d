"""Kernels that vLLM cannot do without, of DeepGEMM, FlashInfer and the CuTe DSL.

Where vLLM has a torch or Triton twin for other cards, that twin takes the kernel's place.
"""

import os
from types import ModuleType
from typing import Any

from ..errors import NoStandInError
from ..kernels import deep_gemm, norms
from ..replacing import IfPresent, lacking, replace, returning, when_imported
from ..stubs import provide_module, stand_in_for

_COMPRESSOR = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
_MINIMAX = "vllm.models.minimax_m3.nvidia.ops"
_V41 = "vllm.models.deepseek_v41.nvidia.specialized_decode"
_ROUTER = "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"
_MEMORY_OF_PEERS = "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"
_QUERY = "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"


def _compress_with_triton(compressor: ModuleType) -> None:
    def compress(store_full_kv: bool, store_full_fp8: bool, **named: Any) -> None:
        if store_full_kv:
            raise NoStandInError.naming("DeepSeek V4's compressor, into a cache of whole keys,")
        named.pop("fp8_scale", None)  # It is for such a cache.
        compressor.compress_norm_rope_store_triton(**named)

    provide_module(_COMPRESSOR, _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress)


def _query_with_triton(kernels: ModuleType) -> None:
    provide_module(_QUERY, fused_q_cutedsl=None, is_fused_q_cutedsl_supported=returning(False))


def _decline_what_needs_the_cute_dsl() -> None:
    """Each of these modules imports it just to say whether its kernel applies."""
    no = returning(False)
    scores = lacking("MiniMax-M3's decode scores in the CuTe DSL")
    provide_module(f"{_MINIMAX}.index_decode_score", minimax_m3_index_decode_score_cutedsl=scores)
    provide_module(f"{_MINIMAX}.dense_gemm1_mxfp8", can_fuse_gemm1=no)
    provide_module(
        f"{_MINIMAX}.finalize_allreduce_norm",
        supports_fused_moe_finalize=no,
        init_fused_moe_finalize=None,
    )
    provide_module(f"{_V41}.ampere.columns", supports_column_gathers=no)
    when_imported(_V41, optional=True)(
        lambda module: replace(module, records_decode_metadata=IfPresent(no))
    )
    when_imported("vllm.vllm_flash_attn.flash_attn_interface", optional=True)(
        lambda module: replace(module, FA4_AVAILABLE=IfPresent(False))
    )
    when_imported("vllm.models.qwen4_exp.nvidia.ops.hc", optional=True)(
        lambda module: replace(module, hc_up_gate_mix_small_m_supported=IfPresent(no))
    )


def install() -> None:
    provide_module("deep_gemm", **deep_gemm.FUNCTIONS)
    provide_module("flashinfer.norm", **norms.OF_FLASHINFER)  # Imported with no other way out.
    provide_module(
        _ROUTER,
        bf16x3_router_gemm=lambda x, weight: x.float() @ weight.T,
        _SM90_BF16X3_ROUTER_GEMM_KERNEL=stand_in_for("a kernel", register_warmup=returning(None)),
    )
    provide_module(_MEMORY_OF_PEERS, get_allreduce_workspace=returning(None))  # As with no P2P.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")  # As on a machine with no CUDA compiler.
    when_imported("vllm.models.deepseek_v4.compressor", optional=True)(_compress_with_triton)
    when_imported("vllm.models.deepseek_v32.common.kernels", optional=True)(_query_with_triton)
    _decline_what_needs_the_cute_dsl()
    when_imported("vllm.models.inkling2.nvidia.ops.linear", optional=True)(
        lambda module: replace(module, is_flashinfer_autotuning=IfPresent(returning(False)))
    )
