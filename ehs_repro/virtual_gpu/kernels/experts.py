"""Routing kernels for mixture-of-experts layers. The experts run in vLLM's own Triton kernel.

A padding row is routed to expert -1, which `moe_align_block_size` and `moe_sum` then skip.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .registry import binding, kernel


def top_indices(preference: Tensor, count: int) -> Tensor:
    """Return each row's top `count` indices. As on a GPU, the lower index wins a tie."""
    return preference.sort(dim=1, descending=True, stable=True).indices[:, :count]


def top_indices_in_groups(preference: Tensor, groups: int, kept_groups: int, count: int) -> Tensor:
    """Return each row's top `count` indices within its best `kept_groups` of `groups` groups.

    As in DeepSeek-V3, a group is ranked by the sum of its two highest values.
    """
    by_group = preference.unflatten(1, (groups, -1))
    group_scores = by_group.topk(min(2, by_group.shape[2])).values.sum(2)
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(
        1, top_indices(group_scores, kept_groups), 0
    )
    return top_indices(by_group.masked_fill(dropped[..., None], -torch.inf).flatten(1), count)


def _route(
    weights: Tensor,
    experts: Tensor,
    scores: Tensor,
    chosen: Tensor,
    renormalize: bool,
    scale: float,
    is_padding: Tensor | None,
) -> None:
    """Write the `chosen` expert ids to `experts`, and their routing weights to `weights`.

    The weights are the chosen `scores`, normalized to a sum of 1 if `renormalize`, times `scale`.
    `scores` must not include the routing bias, which affects only the choice of experts. Rows
    marked in `is_padding` get expert -1.
    """
    picked = scores.gather(1, chosen)
    total = picked.sum(1, keepdim=True)
    weights.copy_(scale * picked / (torch.where(total > 0, total, 1) if renormalize else 1))
    experts.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def _top_k(
    weights: Tensor,
    experts: Tensor,
    sources: Tensor,
    scores: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
    is_padding: Tensor | None,
) -> None:
    chosen = top_indices(scores if bias is None else scores + bias, experts.shape[1])
    _route(weights, experts, scores, chosen, renormalize, scale, is_padding)
    sources.copy_(torch.arange(sources.numel()).view(sources.shape[::-1]).T)


@kernel("_moe_C::topk_softmax")
def _topk_softmax(
    weights: Tensor,
    experts: Tensor,
    sources: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    _top_k(weights, experts, sources, logits.float().softmax(1), renormalize, bias, 1, is_padding)


@kernel("_moe_C::topk_sigmoid")
def _topk_sigmoid(
    weights: Tensor,
    experts: Tensor,
    sources: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    scores = logits.float().sigmoid()
    _top_k(weights, experts, sources, scores, renormalize, bias, scale, is_padding)


@kernel("_moe_C::topk_softplus_sqrt")
def _topk_softplus_sqrt(
    weights: Tensor,
    experts: Tensor,
    sources: Tensor,
    logits: Tensor,
    renormalize: bool,
    scale: float,
    bias: Tensor | None,
    tokens: Tensor | None,
    by_token: Tensor | None,
    is_padding: Tensor | None = None,
    image_bias: Tensor | None = None,
    *unused: Any,
) -> None:
    if image_bias is not None:
        raise NoStandInError.naming("routing with a bias for image tokens")
    scores = functional.softplus(logits.float()).sqrt()
    if by_token is None or tokens is None:
        return _top_k(weights, experts, sources, scores, renormalize, bias, scale, is_padding)
    chosen = by_token[tokens.long()].long()
    _route(weights, experts, scores, chosen, renormalize, scale, is_padding)


@binding("_moe_C::grouped_topk")
def _grouped_topk(
    logits: Tensor,
    groups: int,
    kept_groups: int,
    count: int,
    renormalize: bool,
    scale: float,
    bias: Tensor,
    needs_sigmoid: int,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def grouped_topk(
        weights: Tensor, experts: Tensor, logits: Tensor, bias: Tensor, is_padding: Tensor | None
    ) -> None:
        scores = logits.float().sigmoid() if needs_sigmoid else logits.float()
        chosen = top_indices_in_groups(scores + bias, groups, kept_groups, count)
        _route(weights, experts, scores, chosen, renormalize, scale, is_padding)
        if is_padding is not None:
            weights[is_padding] = 0

    weights = logits.new_empty((len(logits), count), dtype=torch.float32)
    experts = torch.empty_like(weights, dtype=torch.int32)
    launch_on_host(grouped_topk, weights, experts, logits, bias, is_padding)
    return weights, experts


def _local_expert_ids(experts: Tensor, local_ids: Tensor | None) -> Tensor:
    """Return this rank's local expert ids, with -1 for padding and for other ranks' experts.

    `local_ids` maps global ids to local ids. It is None if this rank has every expert.
    """
    # Unsigned ids mark padding with all bits set, which this cast turns into -1.
    experts = experts.int()
    if local_ids is None:
        return experts
    return torch.where(experts < 0, -1, local_ids[experts.clamp_min(0)])


@kernel("_moe_C::moe_align_block_size")
def _moe_align_block_size(
    experts: Tensor,
    count: int,
    block_size: int,
    rows: Tensor,
    owners: Tensor,
    total: Tensor,
    local_ids: Tensor | None = None,
    kept: Tensor | None = None,
) -> None:
    """Sort the (token, expert) pairs by expert, and pad each expert's pairs to whole blocks.

    `experts` holds each token's expert ids, `count` is the number of experts, and `local_ids` maps
    global ids to this rank's ids. `rows` receives the pairs' flat indices, with the number of pairs
    as the padding value. `owners` receives each block's expert, and `total` the padded length.
    `kept` receives each pair's own flat index, or -1 if the pair was dropped.
    """
    flat = experts.flatten().int()
    flat = _local_expert_ids(flat.masked_fill(flat >= count, -1), local_ids)
    rows.fill_(len(flat))
    owners.fill_(-1)
    block = 0
    for expert in flat[flat >= 0].unique().tolist():
        own = (flat == expert).nonzero()[:, 0]
        rows[block * block_size :][: len(own)] = own
        blocks = -(-len(own) // block_size)
        owners[block : block + blocks] = expert
        block += blocks
    total.fill_(block * block_size)
    if kept is not None:
        kept.view(-1).copy_(torch.where(flat >= 0, torch.arange(len(flat)), -1))


@kernel("_moe_C::moe_sum")
def _moe_sum(
    parts: Tensor, out: Tensor, experts: Tensor | None = None, local_ids: Tensor | None = None
) -> None:
    if experts is not None:
        parts = parts.masked_fill(_local_expert_ids(experts, local_ids)[..., None] < 0, 0)
    out.copy_(parts.float().sum(1))
