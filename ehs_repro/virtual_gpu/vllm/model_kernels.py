"""Installs CPU implementations of the kernels that single models compile for an H100 or a B200."""

from types import ModuleType

import torch
from torch import Tensor

from ..cuda.launches import as_kernel
from ..environment import gpu_model, has_kernel_libraries
from ..kernels import block_sparse, tiled_experts
from ..replacing import IfPresent, replace, returning, when_imported
from ..stubs import make_stub, provide_module
from .packages import denying

_FMHA = "vllm.third_party.fmha_sm100"
_INKLING2 = "vllm.models.inkling2.nvidia"


def _beam_output_gate(
    attn_output: Tensor, gate: Tensor, gate_bias: Tensor, heads: int, head_dim: int, output: Tensor
) -> None:
    factors = torch.sigmoid(gate.reshape(-1, heads, head_dim) + gate_bias.view(heads, 1))
    torch.mul(attn_output, factors.view(attn_output.shape), out=output)


def _replace_inkling2_matmul(module: ModuleType) -> None:
    def configs(nvfp4: bool, tile_n: int) -> dict[str, tuple[int, int]]:
        """Return the kernels that vLLM looks for, with TRTLLM-GEN's code for their scale layout."""
        return dict.fromkeys(module._KERNELS[nvfp4, tile_n], (0, 3 if tile_n >= 128 else 1))

    binding = make_stub(
        "inkling2_trtllm_bmm",
        bmm_run=as_kernel(tiled_experts.bmm_run),
        bmm_workspace_size=returning(0),
    )
    replace(module, _module=returning((binding, None)), configs=configs)


def _round_to_fp4_in_software(module: ModuleType) -> None:
    """Use vLLM's Triton code for a PTX instruction that converts to FP4. Both round alike."""
    replace(module, _HW_E2M1=IfPresent(module.tl.constexpr(False)))


def _use_hopper_attention(module: ModuleType) -> None:
    check = denying("Inkling2's FlashAttention 4 and Gluon attention kernels")
    replace(module, use_sm100_kernels=IfPresent(check))


def _disable_flashinfer_msa(module: ModuleType) -> None:
    check = denying("FlashInfer's block-sparse attention for MiniMax-M3")
    replace(module, has_flashinfer_msa_sm90=IfPresent(check))


def _install_blackwell_kernels() -> None:
    provide_module("vllm.models.beam.nvidia.attention_ops_cutedsl", run=_beam_output_gate)
    provide_module(
        f"{_FMHA}.api",
        _fmha_sm100_plan=block_sparse.plan_scores,
        _fmha_sm100=as_kernel(block_sparse.prefill_scores),
        sparse_topk_select=as_kernel(block_sparse.sparse_topk_select),
    )
    provide_module(
        f"{_FMHA}.sparse",
        build_k2q_csr=as_kernel(block_sparse.build_k2q_csr),
        sparse_atten_func=as_kernel(block_sparse.sparse_atten_func),
    )
    when_imported(f"{_INKLING2}.ops.trtllm_bmm", optional=True)(_replace_inkling2_matmul)
    when_imported(f"{_INKLING2}.ops.nvfp4", optional=True)(_round_to_fp4_in_software)
    # This Triton function only prefetches weights into the L2 cache, with inline PTX.
    when_imported(f"{_INKLING2}.ops.linear", optional=True)(
        lambda module: replace(module, _prefetch_k_group_tile=IfPresent(returning(None)))
    )
    for name in ("attention", "ops.attention", "vision"):
        when_imported(f"{_INKLING2}.{name}", optional=True)(_use_hopper_attention)


def install() -> None:
    provide_module(
        "vllm.models.minimax_m3.nvidia.ops.index_decode_score",
        minimax_m3_index_decode_score_cutedsl=as_kernel(block_sparse.decode_scores),
    )
    if has_kernel_libraries():
        when_imported("vllm.utils.flashinfer", optional=True)(_disable_flashinfer_msa)
    if gpu_model() == "b200":
        _install_blackwell_kernels()
