"""Kernels that vLLM cannot do without, of DeepGEMM, FlashInfer, TileLang and the CuTe DSL.

Where vLLM has a torch or Triton twin for other cards, that twin takes the kernel's place.
"""

import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..errors import NoStandInError
from ..kernels import deep_gemm, norms
from ..kernels.norms import normalised
from ..replacing import IfPresent, replace, returning, when_imported
from ..stand_ins import provide_module

_COMPRESSOR = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
_QUERY = "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"


def _mix_streams(module: ModuleType) -> None:
    """The multi-stream residual of DeepSeek V4."""
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    def before(streams: Tensor, *settings: Any, norm_weight: Any, norm_eps: float, **_: Any) -> Any:
        *mixes, x = mhc_pre_torch(streams, *settings)
        if norm_weight is not None:
            x = normalised(x, norm_weight, norm_eps).to(x.dtype)
        return *mixes, x

    def first(x: Tensor, weights: Tensor, *settings: Any, **named: Any) -> Any:
        streams = x[:, None].repeat(1, weights.shape[1] // x.shape[1], 1)
        return streams, *before(streams, weights, *settings, **named)

    def between(
        x: Tensor, old: Tensor, *rest: Any, reuse_residual: bool = False, **named: Any
    ) -> Any:
        streams = mhc_post_torch(x, old, *rest[:2])
        streams = old.copy_(streams) if reuse_residual else streams
        return streams, *before(streams, *rest[2:], **named)

    def last(streams: Tensor, weights: Tensor, scale: Tensor, base: Tensor, *eps: float) -> Tensor:
        logits = normalised(streams.flatten(1), None, eps[0]) @ weights.T
        shares = torch.sigmoid(logits * scale + base) + eps[1]
        return (shares[..., None] * streams).sum(1).to(streams.dtype)

    replace(
        module,
        mhc_pre_tilelang=before,
        mhc_pre_broadcast_tilelang=IfPresent(first),
        _mhc_fused_post_pre_tilelang_impl=IfPresent(between),
        mhc_post_tilelang=mhc_post_torch,
        hc_head_fused_kernel_tilelang=last,
    )


def _compress_with_triton(compressor: ModuleType) -> None:
    def compress(store_full_kv: bool, store_full_fp8: bool, **named: Any) -> None:
        if store_full_kv:
            raise NoStandInError.naming("DeepSeek V4's compressor, into a cache of whole keys,")
        named.pop("fp8_scale", None)  # It is for such a cache.
        compressor.compress_norm_rope_store_triton(**named)

    provide_module(_COMPRESSOR, _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress)


def _query_with_triton(kernels: ModuleType) -> None:
    provide_module(_QUERY, fused_q_cutedsl=None, is_fused_q_cutedsl_supported=returning(False))


def install() -> None:
    provide_module("deep_gemm", **deep_gemm.FUNCTIONS)
    provide_module("flashinfer.norm", **norms.OF_FLASHINFER)  # Imported with no other way out.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")  # As on a machine with no CUDA compiler.
    when_imported("vllm.model_executor.kernels.mhc.tilelang", optional=True)(_mix_streams)
    when_imported("vllm.models.deepseek_v4.compressor", optional=True)(_compress_with_triton)
    when_imported("vllm.models.deepseek_v32.common.kernels", optional=True)(_query_with_triton)
