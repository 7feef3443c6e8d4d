"""Installs CPU implementations of the kernels that single models compile for an H100 or a B200."""

from types import ModuleType

import torch
from torch import Tensor

from ..cuda.launches import as_kernel
from ..environment import gpu_model, has_kernel_libraries
from ..kernels import block_sparse
from ..replacing import IfPresent, replace, returning, when_imported
from ..stubs import provide_module
from .packages import denying

_FMHA = "vllm.third_party.fmha_sm100"
_INKLING2 = "vllm.models.inkling2.nvidia"


def _beam_output_gate(
    attn_output: Tensor, gate: Tensor, gate_bias: Tensor, heads: int, head_dim: int, output: Tensor
) -> None:
    factors = torch.sigmoid(gate.reshape(-1, heads, head_dim) + gate_bias.view(heads, 1))
    torch.mul(attn_output, factors.view(attn_output.shape), out=output)


def _use_inkling2_hopper_kernels(ops: ModuleType) -> None:
    """Make Inkling2 run its H100 kernels on a B200.

    The B200's experts round their inputs to FP4. A rounding difference between two correct runs
    can then change a hidden state by more than the tolerance.
    """
    check = denying("Inkling2's B200 kernels for attention, experts and small matmuls")
    replace(ops, use_sm100_kernels=IfPresent(check))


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
    when_imported(f"{_INKLING2}.ops", optional=True)(_use_inkling2_hopper_kernels)
    # This Triton function only prefetches weights into the L2 cache, with inline PTX.
    when_imported(f"{_INKLING2}.ops.linear", optional=True)(
        lambda module: replace(module, _prefetch_k_group_tile=IfPresent(returning(None)))
    )


def install() -> None:
    provide_module(
        "vllm.models.minimax_m3.nvidia.ops.index_decode_score",
        minimax_m3_index_decode_score_cutedsl=as_kernel(block_sparse.decode_scores),
    )
    if has_kernel_libraries():
        when_imported("vllm.utils.flashinfer", optional=True)(_disable_flashinfer_msa)
    if gpu_model() == "b200":
        _install_blackwell_kernels()
