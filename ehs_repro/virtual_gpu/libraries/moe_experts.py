"""The arithmetic that FlashInfer's mixture-of-experts kernels share.

A kernel's host code collects its arguments in a `Call`, and supplies an `Expert` function that
knows its weight format. A route is one of a token's `top_k` (token, expert) pairs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .moe_enums import ActivationType

Call = SimpleNamespace
"""A kernel's arguments, by FlashInfer's parameter names."""

Expert = Callable[[Call, int, Tensor, Tensor], Tensor]
"""Returns one expert's unweighted output rows. It takes the call with CPU tensors, the expert's
local id, the indices of its tokens, and their routing weights as a column."""


def reject(**arguments: Any) -> None:
    """Raise NoStandInError if one of `arguments`, which are not implemented, is set."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NoStandInError.naming(f"FlashInfer's mixture-of-experts kernels with {name}")


def for_expert(values: Tensor | None, expert: int) -> float | None:
    """Return one expert's entry of an optional per-expert parameter."""
    return None if values is None else float(values.reshape(-1)[expert])


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    """Return `values` limited smoothly to the range from `-cap` to `cap`."""
    return values if cap is None else cap * (values / cap).tanh()


def gated_activation(
    kind: int,
    up: Tensor,
    gate: Tensor,
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
) -> Tensor:
    """Return the gated activation `kind` of the two projections.

    In SwiGLU, `alpha` multiplies the sigmoid's argument and `beta` is added to `up`. In SiTU, they
    are the soft caps of `gate` and of `up`.
    """
    if kind == ActivationType.SwigluStep:
        limit = 7.0 if limit is None else limit
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if limit is not None:
        up, gate = up.clamp(-limit, limit), gate.clamp(max=limit)
    if kind == ActivationType.Situ:
        return soft_cap(gate, alpha) * gate.sigmoid() * soft_cap(up, beta)
    if beta:
        up = up + beta
    if kind in (ActivationType.Swiglu, ActivationType.SwigluBias):
        return up * (functional.silu(gate) if alpha is None else gate * (alpha * gate).sigmoid())
    if kind in (ActivationType.Geglu, ActivationType.GegluTanh) and alpha is None:
        approximation = "tanh" if kind == ActivationType.GegluTanh else "none"
        return up * functional.gelu(gate, approximate=approximation)
    raise NoStandInError.naming(f"FlashInfer's activation {ActivationType(kind).name}")


def plain_activation(kind: int, values: Tensor) -> Tensor:
    """Return the activation `kind` of an expert that has no gate."""
    if kind != ActivationType.Relu2:
        raise NoStandInError.naming(f"FlashInfer's activation {ActivationType(kind).name}")
    return values.relu().square()


def launch_experts(
    expert: Expert,
    call: Call,
    ids: Tensor,
    weights: Tensor,
    local_experts: range,
    output: Tensor,
    route_rows: Tensor | None = None,
) -> None:
    """Launch a kernel that overwrites `output` with the weighted sum of each token's experts.

    `ids` holds global expert ids, and those outside `local_experts` contribute nothing. With
    `route_rows`, each route's unweighted result is written to that row of `output` instead.
    """

    def fused_moe(
        ids: Tensor, weights: Tensor, output: Tensor, route_rows: Tensor | None, /, **arguments: Any
    ) -> None:
        on_host = Call(**arguments)
        is_weighted = not arguments.get("use_routing_scales_on_input")
        total = torch.zeros(output.shape, dtype=torch.float32)
        for global_id in ids.unique().tolist():
            if global_id not in local_experts:
                continue
            tokens, slots = (ids == global_id).nonzero(as_tuple=True)
            scales = weights[tokens, slots, None].float()
            rows = expert(on_host, global_id - local_experts.start, tokens, scales)
            rows = rows[:, : output.shape[1]].to(output.dtype)
            if route_rows is None:
                total.index_add_(0, tokens, rows * scales if is_weighted else rows.float())
            else:
                output[route_rows[tokens, slots]] = rows
        if route_rows is None:
            output.copy_(total)

    launch_on_host(fused_moe, ids, weights, output, route_rows, costly=True, **vars(call))
