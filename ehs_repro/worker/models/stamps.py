"""What the weightless models put in a row. Every value is exact in bfloat16.

A stamped row starts with nine small digits that spell its token, position, layer and
context. The later elements are drawn by a hash of those, each with any sign, any
mantissa and nearly any exponent. So no part of a row can stand in for another, and no
narrower type can hold it.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .base import Stamp
from .tokens import PADDING_TOKEN, VOCAB_SIZE, next_token

HIDDEN_SIZE = 256
FEATURES = 64
CONSTANT_PADDING = -1
_BASE = 128
_DIGITS, _LAYER_DIGIT = 9, 5
_EXPONENTS = 100  # To either side of 1, which leaves room to sum a row.
_EXACT_SUM = 64
_ROWS_AT_ONCE = 512  # More would not fit the processor's cache.
_CHOICES = 256  # Of a row, in each table.
_GOLDEN = 0x61C8864680B583EB  # The top bits of its multiples, which wrap, are evenly spread.
_DIGIT_SHIFTS = [7, 0, 14, 7, 0, 0, 14, 7, 0]


class _Tables(NamedTuple):
    """Three rows, one of each table, combine into one of 16 million."""

    signs: Tensor
    wide_bits: Tensor
    narrow_bits: Tensor
    weights: Tensor
    choice_shifts: Tensor
    table_starts: Tensor
    digit_shifts: Tensor


@functools.cache
def _tables(device: torch.device) -> _Tables:
    draw = np.random.RandomState(0).randint  # Its numbers are the same in every NumPy.
    signs = draw(2, size=(3 * _CHOICES, FEATURES)) * 2 - 1
    wide = draw(2**16, size=(3 * _CHOICES, HIDDEN_SIZE)) & 0x807F  # A sign and a mantissa.
    narrow, first = wide.copy(), (_CHOICES, HIDDEN_SIZE)
    wide[:_CHOICES] |= draw(127 - _EXPONENTS, 128 + _EXPONENTS, first) << 7
    narrow[:_CHOICES] |= draw(127 + 6, 127 + 8, first) << 7
    bits = (each.astype(np.int16) for each in (wide, narrow))
    weights, starts = draw(2**31, size=FEATURES), np.arange(3) * _CHOICES
    parts = signs.astype(np.int8), *bits, weights, [40, 48, 56], starts, _DIGIT_SHIFTS
    return _Tables(*(torch.as_tensor(part, device=device) for part in parts))


def _drawn(seeds: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """For each seed, a row of each of three tables."""
    tables = _tables(seeds.device)
    choices = ((seeds * _GOLDEN).unsqueeze(-1) >> tables.choice_shifts).bitwise_and_(_CHOICES - 1)
    return torch.embedding(rows, choices.add_(tables.table_starts)).unbind(-2)


def features(tokens: Tensor, positions: Tensor) -> Tensor:
    """1 or -1. Attention that weighs all alike gives their mean over the tokens so far."""
    a, b, c = _drawn(tokens.add(positions.long(), alpha=1021), _tables(tokens.device).signs)
    return (a * b).mul_(c)


def context_from_sums(sums: Tensor) -> Tensor:
    """Sums are clamped to where a mean in bfloat16 still tells them exactly."""
    weighted = sums.clamp(-_EXACT_SUM, _EXACT_SUM).mul_(_tables(sums.device).weights)
    return weighted.sum(-1).remainder_(_BASE**3)


def context_from_means(means: Tensor, positions: Tensor) -> Tensor:
    sums = means.float().nan_to_num(0, 0, 0).clamp_(-1, 1).mul_(positions.unsqueeze(1) + 1)
    return context_from_sums(sums.round_().long())


def contexts(tokens: Tensor) -> Tensor:
    return context_from_sums(features(tokens, torch.arange(len(tokens))).cumsum(0))


def _digits(*numbers: Tensor) -> Tensor:
    """One digit of each, from the first place in a row on."""
    stacked = torch.stack(numbers, dim=-1)
    shifts = _tables(stacked.device).digit_shifts[: len(numbers)]
    return (stacked >> shifts).bitwise_and_(_BASE - 1).add_(1)


def stamped_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    """[tokens, layers, hidden]. No element is zero. Narrow ones fit any type of float."""
    if tokens.numel() > _ROWS_AT_ONCE:
        parts = zip(*(x.split(_ROWS_AT_ONCE) for x in (tokens, positions, context)), strict=True)
        return torch.cat([stamped_rows(t, p, c, layers, is_narrow) for t, p, c in parts])
    t, p, c, tables = tokens.long(), positions.long(), context, _tables(tokens.device)
    seeds = layers.add(t.add(p.add(c, alpha=32771), alpha=1021).unsqueeze(1), alpha=67)
    first, second, third = _drawn(seeds, tables.narrow_bits if is_narrow else tables.wide_bits)
    rows = (first ^ second).bitwise_xor_(third).view(torch.bfloat16)
    rows[..., :_DIGITS] = _digits(t, t, p, p, p, p, c, c, c).unsqueeze(1)
    rows[..., _LAYER_DIGIT] = layers % _BASE + 1
    return rows


def constant_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    values = torch.where(tokens[:, None] == PADDING_TOKEN, CONSTANT_PADDING, layers)
    return values.to(torch.bfloat16)[..., None].repeat(1, 1, HIDDEN_SIZE)


def _spelled(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    digit = (rows[:, :_DIGITS].float().nan_to_num(0, 0, 0).clamp(0, 256).long() - 1).unbind(1)
    position, context = (
        (digit[at] * _BASE + digit[at + 1]) * _BASE + digit[at + 2] for at in (2, 6)
    )
    return digit[0] * _BASE + digit[1], position, digit[_LAYER_DIGIT], context


def read_stamp(vector: Tensor) -> Stamp | None:
    """None for a vector that is not exactly some stamp."""
    token, position, layer, context = _spelled(vector[None])
    if not (stamped_rows(token, position, context, layer)[0, 0] == vector).all():
        return None
    return Stamp(int(token), int(position), int(layer), int(context))


def final_rows(tokens: Tensor, positions: Tensor) -> Tensor:
    """What the logits are computed from. Only its first digits are read."""
    t, p = tokens.long(), positions.long()
    return torch.constant_pad_nd(_digits(t, t, p, p, p).bfloat16(), (0, HIDDEN_SIZE - 5))


def token_and_position(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of `final_rows`."""
    digit = (rows[:, :5].float().nan_to_num(0, 0, 0).long() - 1).unbind(1)
    upper = digit[3].add(digit[2], alpha=_BASE)
    return digit[1].add(digit[0], alpha=_BASE), digit[4].add(upper, alpha=_BASE)


def logits(rows: Tensor, echoes: bool) -> Tensor:
    chosen = next_token(*token_and_position(rows), echoes)
    return (torch.arange(VOCAB_SIZE, device=rows.device) == chosen[:, None]).float() * 30
