"""The attention arithmetic shared by FlashAttention, FlashMLA and FlashInfer on the CPU.

As in the real kernels, the causal mask aligns the last query with the last key, and a query that
attends to no key produces zeros. Tiling is not reproduced, so rounding can differ from a GPU's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import IllegalAddressError, NoStandInError
from .registry import kernel


@dataclass(frozen=True)
class Scoring:
    """The settings that turn query-key products into attention scores."""

    scale: float
    causal: bool
    left: int = -1
    right: int = -1
    """`left` and `right` are the sliding window's extent on each side. -1 means no limit."""
    softcap: float = 0.0
    fa3_lse: bool = False
    """Whether to report the log-sum-exp as FlashAttention 3 does.

    If True, it includes the attention sink, and is -inf when there is nothing to sum. If False, it
    excludes the sink, and is +inf when there are no keys.
    """


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: int,
    scoring: Scoring,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute attention for one sequence, and return the output and the log-sum-exp.

    `q`, `k`, `v` and the output are [tokens, heads, head size]. The log-sum-exp is [heads, tokens].
    `first` is the position of query 0 among the keys, and `scoring` holds the scale, masks and soft
    cap. `slopes` are ALiBi slopes, and `sinks` are attention sink logits, both one per query head.
    `bias` is added to the scores. It is [queries, keys] or [heads, queries, keys], and -inf in it
    masks a key.
    """
    (queries, _, size), (keys, heads, _) = q.shape, k.shape
    grouped = q.transpose(0, 1).float().reshape(heads, -1, size)
    scores = torch.bmm(grouped, k.float().permute(1, 2, 0)).mul_(scoring.scale)
    scores = scores.unflatten(1, (-1, queries))
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    # No causal mask is needed if every query sees every key, as in a decode step.
    sees_every_key = scoring.causal and first >= keys - 1
    if slopes is not None or scoring.left >= 0 or not sees_every_key:
        _apply_bias_and_masks(scores, first, scoring, slopes)
    if bias is not None:
        bias = bias.expand(q.shape[1], queries, keys).unflatten(0, (heads, -1))
        scores.add_(bias).masked_fill_(bias == -torch.inf, -torch.inf)
    keys_lse = scores.logsumexp(-1)
    # A sink adds to the softmax's denominator, but contributes no value to the output.
    lse_with_sink = (
        keys_lse if sinks is None else keys_lse.logaddexp(sinks.float().view(heads, -1, 1))
    )
    divisor = _positive_if_empty(lse_with_sink)
    weights = scores.sub_(divisor.unsqueeze(-1)).exp_()
    out = torch.bmm(weights.flatten(1, 2), v.float().transpose(0, 1))
    if scoring.fa3_lse:
        lse = lse_with_sink
    else:
        lse = divisor if sinks is None else _positive_if_empty(keys_lse)
    return out.view(-1, queries, v.shape[2]).transpose(0, 1), lse.flatten(0, 1)


def _apply_bias_and_masks(
    scores: Tensor, first: int, scoring: Scoring, slopes: Tensor | None
) -> None:
    """Apply the ALiBi bias, the causal mask and the sliding window to `scores`, in place.

    `first` is the position of query 0 among the keys, and `slopes` are the ALiBi slopes, if any.
    """
    heads, _, queries, keys = scores.shape
    if slopes is not None:
        behind = torch.arange(first, first + queries)[:, None] - torch.arange(keys)
        scores -= slopes.view(heads, -1, 1, 1) * behind.abs()
    every = torch.ones((), dtype=torch.bool).expand(queries, keys)
    if scoring.causal or scoring.right >= 0:
        hidden_from = first + (0 if scoring.causal else scoring.right) + 1
        shared = max(hidden_from, 0)  # Every query sees the keys before this one.
        mask = every[:, shared:].triu(hidden_from - shared)
        scores[..., shared:].masked_fill_(mask, -torch.inf)
    if scoring.left >= 0:
        scores.masked_fill_(every.tril(first - scoring.left - 1), -torch.inf)


def _positive_if_empty(lse: Tensor) -> Tensor:
    """Replace -inf, which is the log-sum-exp over no keys, with +inf.

    `exp(score - lse)` is then 0 instead of NaN for a query that attends to no key.
    """
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def paged_rows(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    """Return the rows of tokens `start` to `end` of one sequence from a paged cache.

    `blocks` is the sequence's row of the block table. Raise IllegalAddressError if that row is too
    short, or names a block outside the cache.
    """
    (count, size), capacity = cache.shape[:2], blocks.shape[0] * cache.shape[1]
    used = blocks[start // size : -(-end // size)]
    numbers = used.tolist()
    if end > capacity or min(numbers, default=0) < 0 or max(numbers, default=0) >= count:
        raise IllegalAddressError(
            f"attention over {end} tokens reads out of bounds: the sequence's block table has "
            f"room for {capacity} tokens and names blocks {numbers}, and the KV cache's block ids "
            f"are 0 to {count - 1}"
        )
    return cache.index_select(0, used).flatten(0, 1)[start % size : start % size + end - start]


@kernel("_C::merge_attn_states")
def _merge_attn_states(
    out: Tensor,
    out_lse: Tensor | None,
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    rows_with_prefix: int | None = None,
    out_scale: Tensor | None = None,
) -> None:
    """Merge the attention outputs over a prefix and a suffix of the keys.

    Each `*_lse` is a log-sum-exp. An infinite value means that the part has no keys. If
    `rows_with_prefix` is given, the rows after that many use only the suffix.
    """
    if out_scale is not None:
        raise NoStandInError.naming("merge_attn_states with fp8 output")
    both_lse = torch.stack([prefix_lse, suffix_lse])[..., : len(out)]
    both_lse = both_lse.masked_fill(both_lse.isinf(), -torch.inf)
    if rows_with_prefix is not None:
        both_lse[0, :, rows_with_prefix:] = -torch.inf
    lse = both_lse.logsumexp(0)
    shares = (both_lse - lse).exp().mT[..., None]
    merged = prefix[: len(out)] * shares[0] + suffix[: len(out)] * shares[1]
    merged = torch.where(lse.mT[..., None] == -torch.inf, prefix[: len(out)], merged)
    if rows_with_prefix is not None:
        merged[rows_with_prefix:] = suffix[rows_with_prefix : len(out)]
    out.copy_(merged)
    if out_lse is not None:
        out_lse.copy_(lse)
