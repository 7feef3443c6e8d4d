"""FlashInfer's CuTe DSL kernel for unquantized experts, which is the default on an H100."""

from typing import Any

import torch
from torch import Tensor

from .moe_enums import ActivationType
from .moe_experts import Call, gated_activation, launch_experts, plain_activation, reject
from .registry import library_kernel

_INTERLEAVE = 32
"""The first projection alternates this many rows of the up projection and of the gate."""


def _expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    kind = ActivationType(call.activation_type)
    projected = call.x[tokens].float() @ call.w1_weight[expert].float().T
    if kind.is_gated:
        up, gate = projected.unflatten(1, (-1, 2, _INTERLEAVE)).unbind(2)
        parameters: tuple[float | None, ...] = ()
        if call.situ_beta is not None:
            kind, parameters = ActivationType.Situ, (call.situ_beta, call.situ_linear_beta)
        elif kind == ActivationType.Swiglu:
            parameters = (call.swiglu_alpha, call.swiglu_beta, call.swiglu_limit)
        activated = gated_activation(kind, up, gate, *parameters).flatten(1)
    else:
        activated = plain_activation(kind, projected)
    return activated.to(call.x.dtype).float() @ call.w2_weight[expert].float().T


@library_kernel(
    "flashinfer.cute_dsl_fused_moe_bf16", "flashinfer.fused_moe.cute_dsl_fused_moe_bf16"
)
def cute_dsl_fused_moe_bf16(
    x: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w2_weight: Tensor,
    num_experts: int,
    top_k: int,
    num_local_experts: int | None = None,
    local_expert_offset: int = 0,
    use_fused_finalize: bool = True,
    moe_output: Tensor | None = None,
    enable_pdl: bool = True,
    activation_type: int = ActivationType.Swiglu,
    swiglu_alpha: float | None = None,
    swiglu_beta: float | None = None,
    swiglu_limit: float | None = None,
    situ_beta: float | None = None,
    situ_linear_beta: float | None = None,
    *,
    intermediate_buffer: Tensor | None = None,
    tactic: Any = None,
) -> Tensor:
    """Return the weighted sum of each token's local experts, in `moe_output` if it is given."""
    call = Call(**locals())
    reject(intermediate_buffer=intermediate_buffer)
    output = torch.empty_like(x) if moe_output is None else moe_output
    local = range(local_expert_offset, local_expert_offset + (num_local_experts or num_experts))
    launch_experts(_expert, call, token_selected_experts, token_final_scales, local, output)
    return output
