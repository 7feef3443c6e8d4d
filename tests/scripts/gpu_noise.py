"""A patch that imitates a GPU's nondeterminism.

It adds noise to every linear and MoE layer's output, and routes a few tokens to other experts.
"""

import os

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ehs_repro.worker.planting import around

RELATIVE_NOISE = float(os.environ.get("NOISE", 2**-8))  # One bfloat16 rounding step.
FLIP_RATE = 0.01
EXPERTS = 4


def noisy(compute, *args, **kwargs):
    out = compute(*args, **kwargs)
    out = (out * (1 + RELATIVE_NOISE * torch.randn(out.shape, device=out.device))).to(out.dtype)
    if out.shape[-1] == EXPERTS:  # Only the MoE router's output has this width.
        is_flipped = torch.rand((len(out), 1), device=out.device) < FLIP_RATE
        return torch.where(is_flipped, out.roll(1, dims=-1), out)
    return out


around(UnquantizedLinearMethod, "apply")(noisy)
around(UnquantizedFusedMoEMethod, "apply")(noisy)
