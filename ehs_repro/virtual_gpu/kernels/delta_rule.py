"""The gated delta rule, which is the recurrence of Gated DeltaNet (GDN) and KDA layers."""

from collections.abc import Iterator

import torch
from torch import Tensor


def l2_normalised(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule_steps(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> Iterator[Tensor]:
    """Advance `state` in place by one token at a time, and yield each token's output.

    `state` is float32, with the shape [heads, value size, key size]. `q`, `k` and `v` are [tokens,
    heads, size], and may have fewer heads than the state. `q` is already scaled. `decay` is [tokens,
    heads, 1] for GDN, and has one factor per key channel for KDA. `beta` is [tokens, heads].
    """
    q, k, v = (x.float().repeat_interleave(len(state) // x.shape[1], 1) for x in (q, k, v))
    for query, key, value, factor, rate in zip(q, k, v, decay, beta, strict=True):
        state *= factor[:, None]
        error = value[..., None] - state @ key[..., None]
        state.baddbmm_(error * rate[:, None, None], key[:, None])
        yield (state @ query[..., None])[..., 0]
