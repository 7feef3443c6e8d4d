"""Replaces the DeepGEMM and CuTe DSL kernels that vLLM needs for DeepSeek's models.

Where vLLM has a torch or Triton equivalent for other GPUs, that equivalent runs instead.
"""

import os
from types import ModuleType
from typing import Any

from torch import Tensor

from ..cuda.launches import as_kernel
from ..environment import gpu_model, has_kernel_libraries
from ..errors import NoStandInError
from ..kernels import deep_gemm
from ..kernels.sparse import sparse_decode
from ..libraries import registry
from ..paths_taken import denied
from ..replacing import IfPresent, around, replace, returning, unimplemented, when_imported
from ..stubs import make_stub, provide_module

_COMPRESSOR = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
_COMPRESSOR_STAGES = (
    "_SPARSE_ATTN_COMPRESS_C128_BLOCK8_KERNEL",
    "_SPARSE_ATTN_COMPRESS_NORM_ROPE_STORE_C4_KERNEL",
    "_SPARSE_ATTN_COMPRESS_NORM_ROPE_STORE_FULL_C4_KERNEL",
    "_SPARSE_ATTN_NORM_ROPE_STORE_FULL_KERNEL",
    "_SPARSE_ATTN_NORM_ROPE_STORE_KERNEL",
)
"""The compressor's own kernels, which the model imports only to register them for warm-up."""
_V41 = "vllm.models.deepseek_v41.nvidia.specialized_decode"
_QUERY = "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"
_MEGA_ATTENTION = "vllm.models.deepseek_v41.nvidia.flash_mla_mega_attn"
_SKINNY_GEMM = "vllm.model_executor.kernels.linear.cute_dsl.skinny_fp8_block_gemm"


def _compress_with_triton(compressor: ModuleType) -> None:
    """Run DeepSeek V4's KV compressor with vLLM's Triton kernel instead of the CuTe DSL one."""

    def compress(store_full_kv: bool, store_full_fp8: bool, **named: Any) -> None:
        if store_full_kv:
            raise NoStandInError.naming("DeepSeek V4's compressor with store_full_kv=True")
        named.pop("fp8_scale", None)  # This argument applies only with store_full_kv.
        compressor.compress_norm_rope_store_triton(**named)

    stages = {name: make_stub(name, register_warmup=returning(None)) for name in _COMPRESSOR_STAGES}
    provide_module(_COMPRESSOR, _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress, **stages)


def _query_with_triton(kernels: ModuleType) -> None:
    """Make vLLM prepare DeepSeek V3.2's queries with Triton, by reporting no CuTe DSL support."""

    def is_supported(*args: Any, **kwargs: Any) -> bool:
        return gpu_model() == "b200" and denied("the CuTe DSL kernel for DeepSeek V3.2's queries")

    provide_module(_QUERY, fused_q_cutedsl=None, is_fused_q_cutedsl_supported=is_supported)


@as_kernel
def _sparse_mla(
    q: Tensor,
    swa_cache: Tensor,
    swa_indices: Tensor,
    swa_lens: Tensor,
    compressed_cache: Tensor | None,
    compressed_indices: Tensor | None,
    compressed_lens: Tensor | None,
    sink: Tensor,
    scale: float,
    positions: Tensor | None,
    cos_sin_cache: Tensor | None,
    out: Tensor,
    splits: int | None = None,
    v4_records: bool = False,
) -> None:
    """Run DeepSeek V4.1's decode attention on an H100, which computes the same as FlashMLA's."""
    if positions is not None or not v4_records:
        raise NoStandInError.naming("DeepSeek V4.1's decode attention for an A100")
    window = swa_cache, swa_indices, swa_lens
    compressed = compressed_cache, compressed_indices, compressed_lens
    sparse_decode(
        q[:, None], *window, sink, None, None, *compressed, out.shape[2], scale, out[:, None]
    )


def _supports_column_gathers(config: Any) -> bool:
    is_default = gpu_model() == "h100" and config.parallel_config.tensor_parallel_size > 1
    return is_default and denied("the CuTe DSL kernels for DeepSeek V4.1's column gathers")


def _replace_v41_kernels() -> None:
    """Provide the CuTe DSL modules that DeepSeek V4.1's default attention on an H100 imports."""
    provide_module(f"{_V41}.ampere.columns", supports_column_gathers=_supports_column_gathers)
    provide_module(f"{_V41}.ampere.sparse_mla", sparse_mla=_sparse_mla)
    candidates = unimplemented("DeepSeek V4.1's CuTe DSL indexer for candidate blocks")
    provide_module(f"{_V41}.ampere.mqa_logits", candidate_mqa_logits=candidates)
    provide_module(f"{_V41}.ampere.topk", decode_topk=candidates)
    # On an H100, vLLM imports this class of the A100's backend only to compare types with it.
    builder = type("AmpereSWAMetadataBuilder", (), {})
    provide_module(f"{_V41}.ampere.attention", AmpereSWAMetadataBuilder=builder)
    # These two modules serve a decode path that must be asked for, and that needs a GB300.
    specialized = unimplemented("DeepSeek V4.1's latency-specialized decode")
    provide_module(f"{_V41}.runtime.draft", check_low_batch_graph=specialized)
    provide_module(f"{_V41}.runtime.warmup", warm_up=specialized)


def _deny_mega_attention(module: ModuleType) -> None:
    """Make DeepSeek V4.1 use plain sparse FlashMLA on a B200, and not its fused form."""

    @around(module, "is_flashmla_mega_attn_supported", optional=True)
    def is_supported(original: Any) -> tuple[bool, str | None]:
        supported, reason = original()
        feature = "FlashMLA's mega attention for DeepSeek V4.1"
        return supported and denied(feature), reason or f"{feature} has no CPU implementation"


def _report_cuda_compiler(wrappers: ModuleType) -> None:
    """Tell vLLM that nvcc is installed, because it turns DeepGEMM off without it."""
    replace(
        wrappers,
        _deep_gemm_nvcc_path=IfPresent(returning("nvcc")),
        _nvcc_version=IfPresent(returning(None)),
    )


def install() -> None:
    if has_kernel_libraries():
        registry.install("deep_gemm")
        when_imported("vllm.utils.deep_gemm", optional=True)(_report_cuda_compiler)
    else:
        provide_module("deep_gemm", **deep_gemm.FUNCTIONS)
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
    # vLLM has plans for this CuTe DSL matmul only on a GB300.
    provide_module(
        _SKINNY_GEMM,
        get_skinny_fp8_block_gemm_plan=returning(None),
        shape_dynamic_skinny_fp8_block_gemm=None,
    )
    when_imported("vllm.models.deepseek_v4.compressor", optional=True)(_compress_with_triton)
    when_imported("vllm.models.deepseek_v32.common.kernels", optional=True)(_query_with_triton)
    when_imported(_MEGA_ATTENTION, optional=True)(_deny_mega_attention)
    _replace_v41_kernels()
