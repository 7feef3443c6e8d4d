"""FlashInfer's TensorRT-LLM kernels for unquantized experts, which are the default on a B200."""

from typing import Any

from torch import Tensor

from .moe_enums import ActivationType, WeightLayout
from .moe_experts import Call, reject
from .moe_layouts import from_block_layout, unshuffle_columns
from .moe_trtllm import activate, entry_point, run, tensor_if_finalized
from .registry import library_kernel


def _project(rows: Tensor, weight: Tensor) -> Tensor:
    return unshuffle_columns(rows.bfloat16().float() @ from_block_layout(weight).float().T)


def _expert(call: Call, expert: int, tokens: Tensor, scales: Tensor) -> Tensor:
    projected = _project(call.hidden_states[tokens], call.gemm1_weights[expert])
    return _project(activate(call, expert, projected), call.gemm2_weights[expert])


def _run(arguments: dict[str, Any]) -> Tensor | list[Tensor]:
    reject(
        unshuffled_weights=not arguments["use_shuffled_weight"],
        unblocked_weights=arguments["weight_layout"] != WeightLayout.BlockMajorK,
    )
    return tensor_if_finalized(run(_expert, arguments, arguments["hidden_states"].shape[1]))


@library_kernel(*entry_point("trtllm_bf16_moe"))
def trtllm_bf16_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = WeightLayout.BlockMajorK,
    do_finalize: bool = True,
    enable_pdl: bool = True,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    **unimplemented: Any,
) -> Tensor | list[Tensor]:
    """Route the tokens, and run bfloat16 experts. The routing weights apply to their outputs."""
    return _run(locals())


@library_kernel(*entry_point("trtllm_bf16_routed_moe"))
def trtllm_bf16_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = WeightLayout.BlockMajorK,
    do_finalize: bool = True,
    enable_pdl: bool = True,
    gemm1_lora_delta: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    **unimplemented: Any,
) -> Tensor | list[Tensor]:
    """Run bfloat16 experts on tokens that are already routed."""
    return _run(locals())
