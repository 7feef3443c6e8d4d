"""Kernels that index by token id: the embedding lookup and the repetition penalty."""

import torch
from torch import Tensor

from .registry import kernel


@kernel("_C::vocab_parallel_embedding")
def _vocab_parallel_embedding(
    out: Tensor,
    ids: Tensor,
    weight: Tensor,
    start: int,
    end: int,
    padding: int,
    added_start: int,
    added_end: int,
) -> None:
    """Look up this rank's embeddings, and write zeros for tokens that belong to another shard.

    This rank has the regular token ids from `start` to `end`, and the added ones from `added_start`
    to `added_end`. In `weight`, the added tokens' rows come after the regular rows and `padding`
    unused rows.
    """
    own, added = (ids >= start) & (ids < end), (ids >= added_start) & (ids < added_end)
    rows = torch.where(own, ids - start, ids - added_start + end - start + padding)
    out.copy_(weight[rows * (own | added)].masked_fill_(~(own | added)[..., None], 0))


@kernel("_C::apply_repetition_penalties_")
def _apply_repetition_penalties(
    logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor
) -> None:
    penalty = torch.where(in_prompt | in_output, penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))
