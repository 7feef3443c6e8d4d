"""The routing, activation and outputs that FlashInfer's TensorRT-LLM experts share on a B200.

Each weight format has two entry points. One takes the router's logits, and the `routed` one takes
the expert ids and routing weights that vLLM computed.
"""

from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels.experts import top_indices, top_indices_in_groups
from .moe_enums import ActivationType, RoutingMethodType
from .moe_experts import (
    Call,
    Expert,
    for_expert,
    gated_activation,
    launch_experts,
    plain_activation,
    reject,
)

_DEFAULTS = {
    "activation_type": ActivationType.Swiglu,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
    "output": None,
    "routing_replay_out": None,
}
"""The values of the parameters that only some entry points have."""
_UNIMPLEMENTED = ("gemm1_lora_delta", "num_fused_shared_experts", "per_token_scale")


def entry_point(name: str) -> tuple[str, ...]:
    """Return the dotted names under which FlashInfer exports the kernel `name`."""
    return f"flashinfer.fused_moe.{name}", f"flashinfer.{name}", f"flashinfer.fused_moe.core.{name}"


def _choose(call: Call, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the expert ids and routing weights for `logits`.

    Only the DeepSeekV3 and MiniMax2 methods use the bias and `routed_scaling_factor`.
    """
    method = RoutingMethodType(call.routing_method_type)
    if method in (RoutingMethodType.DeepSeekV3, RoutingMethodType.MiniMax2):
        scores = logits.sigmoid()
        preference = scores if bias is None else scores + bias
        if method == RoutingMethodType.DeepSeekV3 and (call.n_group or 0) > 1:
            ids = top_indices_in_groups(preference, call.n_group, call.topk_group, call.top_k)
        else:
            ids = top_indices(preference, call.top_k)
        scale = 1.0 if call.routed_scaling_factor is None else call.routed_scaling_factor
        picked = scores.gather(1, ids)
        return ids, scale * picked / (picked.sum(1, keepdim=True) + 1e-20)
    ids = top_indices(logits, call.top_k)
    picked = logits.gather(1, ids)
    if method == RoutingMethodType.Default:
        return ids, logits.softmax(1).gather(1, ids)
    if method in (RoutingMethodType.Renormalize, RoutingMethodType.RenormalizeNaive):
        return ids, picked.softmax(1)
    if method == RoutingMethodType.TopK:
        return ids, picked
    if method == RoutingMethodType.Unspecified:
        raise NoStandInError.naming("FlashInfer's routing with an unspecified method")
    picked = picked.sigmoid()
    if method == RoutingMethodType.SigmoidRenorm and call.norm_topk_prob:
        return ids, picked / picked.sum(1, keepdim=True)
    return ids, picked


def _routes(call: Call) -> tuple[Tensor, Tensor]:
    """Return the global expert ids and the routing weights, launching a kernel if need be."""
    given = vars(call).pop("topk_ids", None)
    if isinstance(given, tuple):
        return given
    ids = call.hidden_states.new_empty((len(call.hidden_states), call.top_k), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.bfloat16)

    def unpack(ids: Tensor, weights: Tensor, packed: Tensor) -> None:
        ids.copy_(packed >> 16)
        weights.copy_(packed.to(torch.int16).view(torch.bfloat16))

    def route(
        ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, replay: Tensor | None
    ) -> None:
        chosen, chosen_weights = _choose(call, logits.float(), bias)
        ids.copy_(chosen)
        weights.copy_(chosen_weights)
        if replay is not None:
            replay[: len(ids)] = ids

    if given is not None:
        launch_on_host(unpack, ids, weights, given)
        return ids, weights
    if call.routing_method_type == RoutingMethodType.DeepSeekV3 and (call.n_group or 0) > 1:
        assert call.topk_group, "if n_group is given, topk_group must be given"
    if call.routing_method_type == RoutingMethodType.Llama4 and call.top_k != 1:
        raise NoStandInError.naming("FlashInfer's Llama 4 routing to more than one expert")
    logits, bias = call.routing_logits, call.routing_bias
    launch_on_host(route, ids, weights, logits, bias, call.routing_replay_out)
    return ids, weights


def _sort_routes(rows: Tensor, ids: Tensor, local: range) -> None:
    """Write each route's row in the output sorted by expert, or -1 for another rank's expert."""
    is_local = (ids >= local.start) & (ids < local.stop)
    order = ids.masked_fill(~is_local, local.stop).flatten().argsort(stable=True)
    rows.copy_(order.argsort().view_as(ids).masked_fill(~is_local, -1))


def run(expert: Expert, arguments: dict[str, Any], hidden_size: int) -> list[Tensor]:
    """Launch the routing and the experts for an entry point's `arguments`, and return its results.

    That is `[output]`. Without `do_finalize`, it is the routes' unweighted results, their routing
    weights, and each route's row in the first.
    """
    call = Call(**{**_DEFAULTS, **arguments})
    reject(**call.unimplemented, **{name: arguments.get(name) for name in _UNIMPLEMENTED})
    ids, weights = _routes(call)
    local = range(call.local_expert_offset, call.local_expert_offset + call.local_num_experts)
    if call.do_finalize:
        output = call.output
        if output is None:
            output = ids.new_empty((len(ids), hidden_size), dtype=torch.bfloat16)
        launch_experts(expert, call, ids, weights, local, output)
        return [output]
    results = ids.new_empty((ids.numel(), hidden_size), dtype=torch.bfloat16)
    rows = ids.new_empty(ids.shape, dtype=torch.int32)
    launch_on_host(_sort_routes, rows, ids, local)
    launch_experts(expert, call, ids, weights, local, results, rows)
    return [results, weights, rows.flatten()]


def tensor_if_finalized(results: list[Tensor]) -> Tensor | list[Tensor]:
    """Return `results` as the bfloat16 and fp8 entry points do, with no list around one output."""
    return results[0] if len(results) == 1 else results


def activate(
    call: Call,
    expert: int,
    projected: Tensor,
    gate_scale: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """Return the activation of the first projection, whose columns alternate up and gate.

    `projected` is the raw accumulator, and `gate_scale` dequantizes it. The clamp limit and
    SwiGLU's beta are in the accumulator's units. `scale` multiplies the result, and has to include
    the up projection's dequantization if the activation is linear in it.
    """
    kind = ActivationType(call.activation_type)
    gate_scale, scale = gate_scale or 1.0, 1.0 if scale is None else scale
    projected = projected * gate_scale
    if not kind.is_gated:
        return scale * plain_activation(kind, projected)
    alpha, beta = for_expert(call.gemm1_alpha, expert), for_expert(call.gemm1_beta, expert)
    limit = for_expert(call.gemm1_clamp_limit, expert)
    limit = None if limit is None else limit * gate_scale
    if kind == ActivationType.Situ:
        alpha, beta = alpha or 1.0, beta or 1.0
    else:
        beta, scale = (beta or 0.0) * gate_scale, scale / gate_scale
    up, gate = projected[:, 0::2], projected[:, 1::2]
    return scale * gated_activation(kind, up, gate, alpha, beta, limit)
