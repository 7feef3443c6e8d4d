"""FlashInfer's TensorRT-LLM kernels for NVFP4 and MXFP4 experts, which are the default on a B200.

NVFP4 weights take NVFP4 activations, and MXFP4 weights take bfloat16 or MXFP8 activations. The
activations' block scales are not swizzled, and those of the weights are.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels import fp4
from .moe_enums import ActivationType
from .moe_experts import Call, for_expert
from .moe_formats import dequantize_mxfp8, quantize_mxfp8
from .moe_layouts import unshuffle_columns
from .moe_trtllm import activate, entry_point, run
from .registry import library_kernel


def _project(rows: Tensor, expert: int, weights: Tensor, scales: Tensor, bias: Any) -> Tensor:
    """Return the raw accumulator of one projection. The bias is shuffled like the weight's rows."""
    block = 2 * weights.numel() // scales.numel()
    product = rows @ fp4.dequantize_swizzled(weights[expert], scales[expert], block).T
    return unshuffle_columns(product if bias is None else product + bias[expert])


def _input_rows(call: Call, tokens: Tensor) -> Tensor:
    rows = call.hidden_states[tokens]
    if rows.dtype == torch.bfloat16:
        return rows.float()
    scales = call.hidden_states_scale.view(len(call.hidden_states), -1)[tokens]
    return (fp4.dequantize_nvfp4 if rows.dtype == torch.uint8 else dequantize_mxfp8)(rows, scales)


def _round_like(values: Tensor, hidden_states: Tensor) -> Tensor:
    """Return `values` after quantization to the format of `hidden_states`."""
    if hidden_states.dtype == torch.bfloat16:
        return values.bfloat16().float()
    if hidden_states.dtype == torch.uint8:
        return fp4.dequantize_nvfp4(*fp4.quantize_nvfp4(values, 1.0))
    return dequantize_mxfp8(*quantize_mxfp8(values))


def _expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    rows = _input_rows(call, tokens)
    rows = _project(rows, expert, call.gemm1_weights, call.gemm1_weights_scale, call.gemm1_bias)
    gate_scale = for_expert(call.output1_scale_gate_scalar, expert)
    rows = activate(call, expert, rows, gate_scale, for_expert(call.output1_scale_scalar, expert))
    rows = _round_like(rows, call.hidden_states)
    rows = _project(rows, expert, call.gemm2_weights, call.gemm2_weights_scale, call.gemm2_bias)
    output_scale = for_expert(call.output2_scale_scalar, expert)
    return rows if output_scale is None else rows * output_scale


@library_kernel(*entry_point("trtllm_fp4_block_scale_moe"))
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    **unimplemented: Any,
) -> list[Tensor]:
    """Route the tokens, and run 4-bit experts. `output` may omit the hidden size's padding."""
    return run(_expert, locals(), gemm2_weights.shape[1])


@library_kernel(*entry_point("trtllm_fp4_block_scale_routed_moe"))
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    **unimplemented: Any,
) -> list[Tensor]:
    """Run 4-bit experts on tokens that are already routed."""
    return run(_expert, locals(), gemm2_weights.shape[1])
