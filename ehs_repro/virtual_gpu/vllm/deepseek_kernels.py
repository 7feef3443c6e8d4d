"""Replaces the DeepGEMM and CuTe DSL kernels that vLLM needs for DeepSeek's models.

Where vLLM has a torch or Triton equivalent for other GPUs, that equivalent runs instead.
"""

import os
from types import ModuleType
from typing import Any

from ..errors import NoStandInError
from ..kernels import deep_gemm
from ..replacing import IfPresent, replace, returning, when_imported
from ..stubs import provide_module

_COMPRESSOR = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
_V41 = "vllm.models.deepseek_v41.nvidia.specialized_decode"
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


def install() -> None:
    provide_module("deep_gemm", **deep_gemm.FUNCTIONS)
    # DeepGEMM's matmuls are turned off, as on a machine with no CUDA compiler.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
    when_imported("vllm.models.deepseek_v4.compressor", optional=True)(_compress_with_triton)
    when_imported("vllm.models.deepseek_v32.common.kernels", optional=True)(_query_with_triton)
    unsupported = returning(False)
    provide_module(f"{_V41}.ampere.columns", supports_column_gathers=unsupported)
    when_imported(_V41, optional=True)(
        lambda module: replace(module, records_decode_metadata=IfPresent(unsupported))
    )
