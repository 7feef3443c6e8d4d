"""Replaces the FlashInfer and CuTe DSL kernels that vLLM needs for some models.

Where vLLM has a torch or Triton equivalent for other GPUs, that equivalent runs instead.
"""

from ..environment import has_kernel_libraries
from ..kernels import norms
from ..replacing import IfPresent, replace, returning, unimplemented, when_imported
from ..stubs import make_stub, provide_module

_MINIMAX = "vllm.models.minimax_m3.nvidia.ops"
_ROUTER = "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"
_ALLREDUCE_WORKSPACE = "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"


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
    if not has_kernel_libraries():
        when_imported("vllm.vllm_flash_attn.flash_attn_interface", optional=True)(
            lambda module: replace(module, FA4_AVAILABLE=IfPresent(False))
        )
    when_imported("vllm.models.qwen4_exp.nvidia.ops.hc", optional=True)(
        lambda module: replace(module, hc_up_gate_mix_small_m_supported=IfPresent(unsupported))
    )


def install() -> None:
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
    _disable_cute_dsl_kernels()
    when_imported("vllm.models.inkling2.nvidia.ops.linear", optional=True)(
        lambda module: replace(module, is_flashinfer_autotuning=IfPresent(returning(False)))
    )
