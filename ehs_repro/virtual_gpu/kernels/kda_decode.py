"""The fused KDA decode kernels: convolution, delta rule and gated norm in one launch.

FlashInfer's kernel verifies draft tokens on a B200. vLLM's own is for decoding without a drafter.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from .delta_rule import bounded_decay, convolved, delta_rule_steps, l2_normalised, state_at
from .norms import normalised
from .registry import binding


def decode(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_state: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cache: Tensor,
    out: Tensor,
    lower_bound: float | None = None,
    output_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    *,
    starts: Tensor | None = None,
    accepted: Tensor | None = None,
) -> None:
    """Resume each request from its last accepted token, and store the state after each new token.

    Without `starts`, each request has one token, and even vLLM's null block (slot 0) is updated.
    """
    size, history = cache.shape[-1], weight.shape[1] - 1
    weight = weight.transpose(1, 2).flatten(0, 1)
    if lower_bound is None:
        rates = functional.softplus(raw_gate[0].float() + dt_bias.view(-1, size))
        decay = (-a_log.exp().view(-1, 1) * rates).exp()
    else:
        decay = bounded_decay(raw_gate[0], a_log, dt_bias, lower_bound)
    beta = raw_beta[0].float().sigmoid()
    bounds = range(len(x) + 1) if starts is None else starts.tolist()
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        slots, rows = state_indices[request].view(-1).tolist(), slice(start, end)
        last = 0 if accepted is None else int(accepted[request]) - 1
        if start == end or (starts is not None and min(slots[0], slots[last]) <= 0):
            out[0, rows] = 0
            continue
        past = state_at(conv_state, slots[0])
        window = torch.cat([past[:, last : last + history], x[rows].T], 1)
        past[:, : window.shape[1] - 1] = window[:, 1:]
        q, k, v = convolved(window, weight, bias).to(x.dtype).unflatten(1, (3, -1, size)).unbind(1)
        state = state_at(cache, slots[last]).to(torch.float32, copy=True)
        q, k = l2_normalised(q) * size**-0.5, l2_normalised(k)
        steps = delta_rule_steps(state, q, k, v, decay[rows], beta[rows])
        for token, (result, slot) in enumerate(zip(steps, slots, strict=False), start):
            if output_gate is not None:
                gate = output_gate.squeeze(0) if output_gate.dim() == 4 else output_gate
                result = normalised(result, norm_weight, norm_eps) * gate[token].float().sigmoid()
            out[0, token] = result
            if starts is None or slot > 0:
                state_at(cache, slot).copy_(state)


@binding("_C::fused_kda_decode")
def _fused_kda_decode(*arguments: object) -> None:
    launch_on_host(decode, *arguments, costly=True)
