"""A patch that makes each product as unrepeatable as on a GPU, and flips some choices of expert."""

import os

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ehs_repro.worker.planting import around

SHARE = float(os.environ.get("NOISE", 2**-8))  # One step of a bfloat16.
FLIPPED = 0.01
EXPERTS = 4


def noisy(compute, *args, **kwargs):
    out = compute(*args, **kwargs)
    out = (out * (1 + SHARE * torch.randn(out.shape, device=out.device))).to(out.dtype)
    if out.shape[-1] == EXPERTS:  # A router's scores.
        is_flipped = torch.rand((len(out), 1), device=out.device) < FLIPPED
        return torch.where(is_flipped, out.roll(1, dims=-1), out)
    return out


around(UnquantizedLinearMethod, "apply")(noisy)
around(UnquantizedFusedMoEMethod, "apply")(noisy)
