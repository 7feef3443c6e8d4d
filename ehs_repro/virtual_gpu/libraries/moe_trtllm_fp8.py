"""FlashInfer's TensorRT-LLM kernels for fp8 experts, which are the default on a B200."""

from typing import Any

from torch import Tensor

from ..kernels import fp4
from .moe_enums import ActivationType, Fp8QuantizationType, WeightLayout
from .moe_experts import Call, for_expert, reject
from .moe_formats import (
    dequantize_block_fp8,
    dequantize_mxfp8,
    quantize_mxfp8,
    round_to_block_fp8,
    round_to_fp8,
)
from .moe_layouts import from_block_layout, unshuffle_columns
from .moe_trtllm import activate, entry_point, run, tensor_if_finalized
from .registry import library_kernel


def _per_tensor_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    rows = call.hidden_states[tokens].float()
    if call.use_routing_scales_on_input:
        rows = rows * scales
    projected = unshuffle_columns(rows @ call.gemm1_weights[expert].float().T)
    activated = activate(
        call,
        expert,
        projected,
        for_expert(call.output1_scales_gate_scalar, expert),
        for_expert(call.output1_scales_scalar, expert),
    )
    result = unshuffle_columns(round_to_fp8(activated) @ call.gemm2_weights[expert].float().T)
    return result * for_expert(call.output2_scales_scalar, expert)


def _deepseek_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    def project(rows: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        if call.weight_layout == WeightLayout.BlockMajorK:
            weight = from_block_layout(weight)
        product = rows @ dequantize_block_fp8(weight, weight_scales).T
        return unshuffle_columns(product, 64) if call.use_shuffled_weight else product

    # The kernel reads the scales as [hidden / 128, tokens], whatever their strides are.
    row_scales = call.hidden_states_scale.view(-1).view(-1, len(call.hidden_states)).T
    rows = fp4.scale_blocks(call.hidden_states[tokens].float(), row_scales[tokens])
    projected = project(rows, call.gemm1_weights[expert], call.gemm1_weights_scale[expert])
    if ActivationType(call.activation_type).is_gated:
        # Only in this format are the up projection and the gate stored as two halves.
        projected = projected.unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    activated = round_to_block_fp8(activate(call, expert, projected))
    return project(activated, call.gemm2_weights[expert], call.gemm2_weights_scale[expert])


def _mxfp8_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    def project(rows: Tensor, weight: Tensor, swizzled: Tensor) -> Tensor:
        weight_scales = fp4.unswizzle(swizzled, len(weight), weight.shape[1] // fp4.MXFP4_BLOCK)
        return unshuffle_columns(rows @ dequantize_mxfp8(weight, weight_scales).T)

    row_scales = call.hidden_states_scale.view(len(call.hidden_states), -1)
    rows = dequantize_mxfp8(call.hidden_states[tokens], row_scales[tokens])
    projected = project(rows, call.gemm1_weights[expert], call.gemm1_weights_scale[expert])
    activated = dequantize_mxfp8(*quantize_mxfp8(activate(call, expert, projected)))
    return project(activated, call.gemm2_weights[expert], call.gemm2_weights_scale[expert])


def _run_block_scaled(arguments: dict[str, Any]) -> Tensor | list[Tensor]:
    kind, layout = arguments["fp8_quantization_type"], arguments["weight_layout"]
    is_mxfp8 = kind == Fp8QuantizationType.MxFp8
    reject(
        other_fp8_formats=not is_mxfp8 and kind != Fp8QuantizationType.DeepSeekFp8,
        transposed_weights=layout == WeightLayout.MajorMn,
        blocked_mxfp8_weights=is_mxfp8 and layout != WeightLayout.MajorK,
        unshuffled_mxfp8_weights=is_mxfp8 and not arguments["use_shuffled_weight"],
    )
    expert = _mxfp8_expert if is_mxfp8 else _deepseek_expert
    return tensor_if_finalized(run(expert, arguments, arguments["hidden_states"].shape[1]))


@library_kernel(*entry_point("trtllm_fp8_per_tensor_scale_moe"))
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    **unimplemented: Any,
) -> Tensor | list[Tensor]:
    """Route the tokens, and run experts that have one scale for each weight matrix."""
    return tensor_if_finalized(run(_per_tensor_expert, locals(), hidden_states.shape[1]))


@library_kernel(*entry_point("trtllm_fp8_block_scale_moe"))
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    num_fused_shared_experts: int | None = None,
    activation_type: int = ActivationType.Swiglu,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    **unimplemented: Any,
) -> Tensor | list[Tensor]:
    """Route the tokens, and run experts in DeepSeek's block fp8 or in MXFP8."""
    return _run_block_scaled(locals())


@library_kernel(*entry_point("trtllm_fp8_block_scale_routed_moe"))
def trtllm_fp8_block_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    activation_type: int = ActivationType.Swiglu,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    **unimplemented: Any,
) -> Tensor | list[Tensor]:
    """Run experts in DeepSeek's block fp8 or in MXFP8 on tokens that are already routed."""
    return _run_block_scaled(locals())
