"""FlashInfer's CUTLASS kernel for experts, which takes tokens that are already routed.

vLLM picks it on a B200 when the TensorRT-LLM kernels lack the model's routing method, and on an
H100 for some fp8 models. The first projection holds the up projection's rows and then the gate's.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels import fp4
from .moe_enums import ActivationType
from .moe_experts import (
    Call,
    Expert,
    for_expert,
    gated_activation,
    launch_experts,
    plain_activation,
    reject,
)
from .moe_formats import dequantize_block_fp8, round_to_block_fp8, round_to_fp8
from .moe_trtllm import entry_point
from .registry import library_kernel

_PER_TENSOR_SCALES = ("fc1_dequant", "fc2_quant", "fc2_dequant", "fc1_input_dequant")
_BLOCK_SCALES = ("fc1_blocks", "fc2_blocks")
_NVFP4_SCALES = ("fc1_quant", "fc1_blocks", "fc1_dequant", "fc2_quant", "fc2_blocks", "fc2_dequant")


def _activate(call: Call, expert: int, projected: Tensor) -> Tensor:
    kind = ActivationType(call.activation_type)
    if not kind.is_gated:
        return plain_activation(kind, projected)
    up, gate = projected.chunk(2, 1)
    parameters = (call.swiglu_alpha, call.swiglu_beta, call.swiglu_limit)
    return gated_activation(kind, up, gate, *(for_expert(each, expert) for each in parameters))


def _scalar(scales: Tensor, expert: int) -> Tensor:
    """Return one expert's entry of `scales`, which may also be one value for all experts."""
    return scales.reshape(-1)[expert if scales.numel() > 1 else 0]


def _unquantized_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    projected = call.input[tokens].float() @ call.fc1_expert_weights[expert].float().T
    activated = _activate(call, expert, projected).to(call.input.dtype)
    return activated.float() @ call.fc2_expert_weights[expert].float().T


def _per_tensor_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    projected = call.input[tokens].float() @ call.fc1_expert_weights[expert].float().T
    activated = _activate(call, expert, projected * _scalar(call.fc1_dequant, expert))
    rows = round_to_fp8(activated * _scalar(call.fc2_quant, expert))
    return rows @ call.fc2_expert_weights[expert].float().T * _scalar(call.fc2_dequant, expert)


def _block_fp8_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    first = dequantize_block_fp8(call.fc1_expert_weights[expert], call.fc1_blocks[expert])
    second = dequantize_block_fp8(call.fc2_expert_weights[expert], call.fc2_blocks[expert])
    activated = _activate(call, expert, round_to_block_fp8(call.input[tokens]) @ first.T)
    return round_to_block_fp8(activated) @ second.T


def _nvfp4_expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    def matrix(packed: Tensor, block_scales: Tensor) -> Tensor:
        return fp4.dequantize_swizzled(packed, block_scales, fp4.NVFP4_BLOCK)

    rows = matrix(call.input, call.input_sf)[tokens]
    projected = rows @ matrix(call.fc1_expert_weights[expert], call.fc1_blocks[expert]).T
    activated = _activate(call, expert, projected * _scalar(call.fc1_dequant, expert))
    rows = fp4.dequantize_nvfp4(*fp4.quantize_nvfp4(activated, _scalar(call.fc2_quant, expert)))
    result = rows @ matrix(call.fc2_expert_weights[expert], call.fc2_blocks[expert]).T
    return result * _scalar(call.fc2_dequant, expert)


def _format(call: Call) -> tuple[Expert, tuple[str, ...]]:
    """Return the expert function for the weights' format, and the names of its `quant_scales`."""
    if call.use_deepseek_fp8_block_scale:
        return _block_fp8_expert, _BLOCK_SCALES
    if call.fc1_expert_weights.dtype == torch.int64:
        reject(unquantized_nvfp4_input=call.input_sf is None)
        return _nvfp4_expert, _NVFP4_SCALES
    if call.fc1_expert_weights.dtype == torch.float8_e4m3fn:
        reject(unquantized_fp8_input=call.input.dtype != torch.float8_e4m3fn)
        return _per_tensor_expert, _PER_TENSOR_SCALES
    return _unquantized_expert, ()


@library_kernel(*entry_point("cutlass_fused_moe"))
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: list[Tensor],
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: ActivationType = ActivationType.Swiglu,
    **unimplemented: Any,
) -> list[Tensor]:
    """Return the weighted sum of each token's local experts, in `output` if it is given."""
    call = Call(**locals())
    reject(
        expert_biases=fc1_expert_biases is not None or fc2_expert_biases is not None,
        clusters=cluster_size > 1,
        enable_alltoall=enable_alltoall,
        use_w4_group_scaling=use_w4_group_scaling,
        use_mxfp8_act_scaling=use_mxfp8_act_scaling,
        min_latency_mode=min_latency_mode,
        use_packed_weights=use_packed_weights,
        use_wfp4afp8_humming=use_wfp4afp8_humming,
        **unimplemented,
    )
    expert, scale_names = _format(call)
    vars(call).update(zip(scale_names, vars(call).pop("quant_scales") or (), strict=True))
    count, hidden_size, _ = fc2_expert_weights.shape
    if output is None:
        output = input.new_empty((len(input), hidden_size), dtype=output_dtype)
    local = range(ep_rank * count, (ep_rank + 1) * count)
    launch_experts(expert, call, token_selected_experts, token_final_scales, local, output)
    return [output]
