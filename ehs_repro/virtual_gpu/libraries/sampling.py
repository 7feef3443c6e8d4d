"""FlashInfer's top-k selection, and its top-k and top-p sampling.

The samples have the same distribution as FlashInfer's, but come from other random numbers.
"""

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from .registry import library_kernel


def _draw(
    out: Tensor,
    probs: Tensor,
    noise: Tensor,
    top_k: Tensor | int | None,
    top_p: Tensor | float | None,
) -> None:
    """Sample one token per row. Top-p applies to the probabilities that top-k has left.

    As in FlashInfer, every token that ties with the last one kept is kept too.
    """
    ranked = probs.sort(descending=True).values
    if top_k is not None:
        last = torch.as_tensor(top_k).long().clamp(1, probs.shape[1]).expand(len(probs)) - 1
        least = ranked.gather(1, last[:, None])
        probs, ranked = probs * (probs >= least), ranked * (ranked >= least)
    if top_p is not None:
        mass = torch.as_tensor(top_p).reshape(-1, 1) * ranked.sum(1, keepdim=True)
        last = (ranked.cumsum(1) < mass).sum(1, keepdim=True).clamp(max=probs.shape[1] - 1)
        probs = probs * (probs >= ranked.gather(1, last))
    totals = probs.cumsum(1)
    out.copy_((totals < (1 - noise[:, None]) * totals[:, -1:]).sum(1))


def _sample(probs: Tensor, top_k: Tensor | int | None, top_p: Tensor | float | None) -> Tensor:
    out = probs.new_empty(len(probs), dtype=torch.int32)
    noise = torch.rand(len(probs), dtype=torch.float32, device=probs.device)
    launch_on_host(_draw, out, probs.float(), noise, top_k, top_p)
    return out


@library_kernel("flashinfer.sampling.top_p_sampling_from_probs")
def top_p_sampling_from_probs(
    probs: Tensor, top_p: Tensor | float, *, deterministic: bool = True
) -> Tensor:
    return _sample(probs, None, top_p)


@library_kernel("flashinfer.sampling.top_k_sampling_from_probs")
def top_k_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, *, deterministic: bool = True
) -> Tensor:
    return _sample(probs, top_k, None)


@library_kernel("flashinfer.sampling.top_k_top_p_sampling_from_logits")
def top_k_top_p_sampling_from_logits(
    logits: Tensor, top_k: Tensor | int, top_p: Tensor | float, *, deterministic: bool = True
) -> Tensor:
    return _sample(logits.float().softmax(-1), top_k, top_p)


@library_kernel("flashinfer.top_k")
def top_k(
    input: Tensor, k: int, sorted: bool = False, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    values, indices = input.topk(k, sorted=sorted)
    return values, indices
