"""Attention's arithmetic, which the stand-ins for FlashAttention and FlashMLA share.

Kept: masks align with the end of the keys, and a query that sees no key gives zeros.
Dropped: tiling, and so the order of rounding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import IllegalAddressError, NoStandInError
from .registry import kernel


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool
    left: int = -1
    right: int = -1
    """How far a query sees to each side, or -1 for all the way."""
    softcap: float = 0.0
    reports_whole_sum: bool = False
    """As in version 3: the log-sum-exp has the sink, and is -inf for no keys, not +inf."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: int,
    scoring: Scoring,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each is [tokens, heads, size], and query 0 is at position `first` among the keys.

    Gives the output, and the log of each softmax's sum as [heads, tokens].
    """
    (queries, _, size), (keys, heads, _) = q.shape, k.shape
    grouped = q.transpose(0, 1).float().reshape(heads, -1, size)
    scores = torch.bmm(grouped, k.float().permute(1, 2, 0)).mul_(scoring.scale)
    scores = scores.unflatten(1, (-1, queries))
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    is_all_behind = scoring.causal and first >= keys - 1  # As in each step of a decode.
    if slopes is not None or scoring.left >= 0 or not is_all_behind:
        _weigh_distance(scores, first, scoring, slopes)
    of_keys = scores.logsumexp(-1)
    # A sink takes its share of each softmax, and has no value.
    whole = of_keys if sinks is None else of_keys.logaddexp(sinks.float().view(heads, -1, 1))
    divisor = _positive_if_empty(whole)
    weights = scores.sub_(divisor.unsqueeze(-1)).exp_()
    out = torch.bmm(weights.flatten(1, 2), v.float().transpose(0, 1))
    if scoring.reports_whole_sum:
        total = whole
    else:
        total = divisor if sinks is None else _positive_if_empty(of_keys)
    return out.view(-1, queries, v.shape[2]).transpose(0, 1), total.flatten(0, 1)


def _weigh_distance(scores: Tensor, first: int, scoring: Scoring, slopes: Tensor | None) -> None:
    heads, _, queries, keys = scores.shape
    if slopes is not None:
        behind = torch.arange(first, first + queries)[:, None] - torch.arange(keys)
        scores -= slopes.view(heads, -1, 1, 1) * behind.abs()
    every = torch.ones(queries, keys, dtype=torch.bool)
    if scoring.causal or scoring.right >= 0:
        ahead = 0 if scoring.causal else scoring.right
        scores.masked_fill_(every.triu(first + ahead + 1), -torch.inf)
    if scoring.left >= 0:
        scores.masked_fill_(every.tril(first - scoring.left - 1), -torch.inf)


def _positive_if_empty(total: Tensor) -> Tensor:
    return total.nan_to_num(torch.nan, torch.inf, torch.inf)


def paged_rows(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    (count, size), room = cache.shape[:2], blocks.shape[0] * cache.shape[1]
    used = blocks[start // size : -(-end // size)]
    numbers = used.tolist()
    if end > room or min(numbers, default=0) < 0 or max(numbers, default=0) >= count:
        raise IllegalAddressError(
            f"attention over {end} tokens reads blocks {numbers} of {count}, "
            f"through a table that has room for {room} tokens"
        )
    return cache.index_select(0, used).flatten(0, 1)[start % size : start % size + end - start]


@kernel("_C::merge_attn_states")
def _merge_attn_states(
    out: Tensor,
    out_total: Tensor | None,
    prefix: Tensor,
    prefix_total: Tensor,
    suffix: Tensor,
    suffix_total: Tensor,
    rows_with_prefix: int | None = None,
    out_scale: Tensor | None = None,
) -> None:
    """Joins attention over two runs of keys. An infinite total marks a run with none."""
    if out_scale is not None:
        raise NoStandInError.naming("merge_attn_states into fp8")
    totals = torch.stack([prefix_total, suffix_total])[..., : len(out)]
    totals = totals.masked_fill(totals.isinf(), -torch.inf)
    if rows_with_prefix is not None:
        totals[0, :, rows_with_prefix:] = -torch.inf
    total = totals.logsumexp(0)
    shares = (totals - total).exp().mT[..., None]
    merged = prefix[: len(out)] * shares[0] + suffix[: len(out)] * shares[1]
    merged = torch.where(total.mT[..., None] == -torch.inf, prefix[: len(out)], merged)
    if rows_with_prefix is not None:
        merged[rows_with_prefix:] = suffix[rows_with_prefix : len(out)]
    out.copy_(merged)
    if out_total is not None:
        out_total.copy_(total)
