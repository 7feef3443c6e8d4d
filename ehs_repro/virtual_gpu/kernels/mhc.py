"""The arithmetic of the hyper-connection (mHC) kernels that have no torch equivalent in vLLM.

A model with hyper-connections has several residual streams. In this module, "streams" means those,
and not CUDA streams.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import NoStandInError
from .norms import normalised


def _sinkhorn(logits: Tensor, epsilon: float, iterations: int) -> Tensor:
    """Return matrices whose rows and columns each sum to about 1, starting from their softmax."""
    mix = logits.softmax(-1) + epsilon
    for dim in [-2] + [-1, -2] * (iterations - 1):
        mix = mix / (mix.sum(dim, keepdim=True) + epsilon)
    return mix


def pre_norm(
    products: Tensor,
    square_sums: Tensor,
    scale: Tensor,
    base: Tensor,
    streams: Tensor,
    gains: Tensor,
    mix: Tensor,
    layer_input: Tensor,
    norm_weight: Tensor,
    shares: Tensor,
    next_shares: Tensor,
    aux: Tensor,
    split_mode: str = "fused",
    **settings: Any,
) -> None:
    """Compute a DeepSeek V4.1 sublayer's input, and the coefficients that mix its output back in.

    `products` and `square_sums` are partial sums from `tf32_hc_prenorm_gemm`. They give `gains`,
    `mix` and `next_shares`, which are all that the mode "stats" writes. The mode "input" writes
    only `layer_input`, the norm of the streams weighted by `shares`. vLLM runs the two modes on
    different CUDA streams.
    """
    if not settings.get("save_pre_mix", True) or settings.get("write_aux"):
        raise NoStandInError.naming("TileLang's mHC pre-norm kernel with non-default options")
    count = streams.shape[1]
    if split_mode != "input":
        mean_squares = square_sums.sum(0)[:, None] / settings["rms_numel"]
        logits = products.sum(0) * (mean_squares + settings["rms_eps"]).rsqrt()
        sizes = [count, count, count * count]
        pre, post, pairs = (logits * scale.repeat_interleave(torch.tensor(sizes)) + base).split(
            sizes, dim=1
        )
        next_shares.copy_(pre.sigmoid() + settings["hc_pre_eps"])
        gains.copy_(post.sigmoid() * settings["hc_post_mult_value"])
        pairs = pairs.unflatten(1, (count, count))
        mix.copy_(
            _sinkhorn(pairs, settings["hc_sinkhorn_eps"], settings["sinkhorn_repeat"]).flatten(1)
        )
    if split_mode != "stats":
        x = (shares[..., None] * streams).sum(1) if settings["use_pre_mix_in"] else streams[:, 0]
        layer_input.copy_(normalised(x.to(streams.dtype), norm_weight, settings["norm_eps"]))
