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
_DIGIT_SHIFTS = [7, 0, 28, 21, 14, 0, 49, 42, 35]
"""Where each digit lies in a number that holds the token, the position and the context."""


class _Tables(NamedTuple):
    """Three rows, one of each table, combine into one of 16 million."""

    signs: Tensor
    wide_bits: Tensor
    narrow_bits: Tensor
    weights: Tensor
    choice_shifts: Tensor
    table_starts: Tensor
    digit_shifts: Tensor
    digit_bits: Tensor
    vocabulary: Tensor


@functools.cache
def _tables(device: torch.device) -> _Tables:
    draw = np.random.RandomState(0).randint  # Its numbers are the same in every NumPy.
    signs = draw(2, size=(3 * _CHOICES, FEATURES)) * 2 - 1
    wide = draw(2**16, size=(3 * _CHOICES, HIDDEN_SIZE)) & 0x807F  # A sign and a mantissa.
    narrow, first = wide.copy(), (_CHOICES, HIDDEN_SIZE)
    wide[:_CHOICES] |= draw(127 - _EXPONENTS, 128 + _EXPONENTS, first) << 7
    narrow[:_CHOICES] |= draw(127 + 6, 127 + 8, first) << 7
    digits = np.arange(1, _BASE + 1, dtype=np.float32).view(np.int32) >> 16
    arrays = {
        "signs": signs.astype(np.int8),
        "wide_bits": wide.astype(np.int16),
        "narrow_bits": narrow.astype(np.int16),
        "weights": draw(2**31, size=FEATURES),
        "choice_shifts": np.array([[40], [48], [56]]),
        "table_starts": np.arange(3)[:, None] * _CHOICES,
        "digit_shifts": np.array(_DIGIT_SHIFTS),
        "digit_bits": digits.astype(np.int16),
        "vocabulary": np.arange(VOCAB_SIZE),
    }
    return _Tables(**{name: torch.as_tensor(arrays[name], device=device) for name in arrays})


def _drawn(seeds: Tensor, rows: Tensor, tables: _Tables) -> Tensor:
    """[3, seeds, width]: for each seed, a row of each of three tables."""
    choices = (seeds * _GOLDEN >> tables.choice_shifts) & (_CHOICES - 1)
    return rows[choices + tables.table_starts]


def features(tokens: Tensor, positions: Tensor) -> Tensor:
    """1 or -1. Attention that weighs all alike gives their mean over the tokens so far."""
    tables = _tables(tokens.device)
    a, b, c = _drawn(tokens.long() + 1021 * positions.long(), tables.signs, tables)
    return a * b * c


def context_from_sums(sums: Tensor) -> Tensor:
    """Sums are clamped to where a mean in bfloat16 still tells them exactly."""
    weighted = sums.clamp(-_EXACT_SUM, _EXACT_SUM).long() * _tables(sums.device).weights
    return weighted.sum(-1) % _BASE**3


def context_from_means(means: Tensor, positions: Tensor) -> Tensor:
    sums = means.float().nan_to_num(0, 0, 0).clamp_(-1, 1).mul_(positions.unsqueeze(1) + 1)
    return context_from_sums(sums.round_())


def contexts(tokens: Tensor) -> Tensor:
    return context_from_sums(features(tokens, torch.arange(len(tokens))).cumsum(0))


def _digits(token: Tensor, position: Tensor, context: Tensor | int, tables: _Tables) -> Tensor:
    """The bits of the first places in a row, all but the layer's."""
    packed = token % _BASE**2 | position % _BASE**3 << 14 | context % _BASE**3 << 35
    return tables.digit_bits[(packed[:, None] >> tables.digit_shifts) & (_BASE - 1)]


def stamped_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    """[tokens, layers, hidden]. No element is zero. Narrow ones fit any type of float."""
    if tokens.numel() > _ROWS_AT_ONCE:
        parts = zip(*(x.split(_ROWS_AT_ONCE) for x in (tokens, positions, context)), strict=True)
        return torch.cat([stamped_rows(t, p, c, layers, is_narrow) for t, p, c in parts])
    t, p, c, numbers = map(Tensor.long, (tokens, positions, context, layers))
    tables = _tables(tokens.device)
    seeds = numbers + 67 * (t + 1021 * (p + 32771 * c))[:, None]
    table = tables.narrow_bits if is_narrow else tables.wide_bits
    first, second, third = _drawn(seeds.reshape(-1), table, tables)
    bits = (first ^ second ^ third).reshape(*seeds.shape, HIDDEN_SIZE)
    bits[..., :_DIGITS] = _digits(t, p, c, tables)[:, None]
    bits[..., _LAYER_DIGIT] = tables.digit_bits[numbers % _BASE]
    return bits.view(torch.bfloat16)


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
    bits = _digits(tokens.long(), positions.long(), 0, _tables(tokens.device))[:, :5]
    return torch.constant_pad_nd(bits, (0, HIDDEN_SIZE - 5)).view(torch.bfloat16)


def _token_and_position(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of `final_rows`."""
    digit = rows[:, :5].float().nan_to_num(0, 0, 0).long() - 1
    position = (digit[:, 2] * _BASE + digit[:, 3]) * _BASE + digit[:, 4]
    return digit[:, 0] * _BASE + digit[:, 1], position


def tokens_in(rows: Tensor) -> Tensor:
    """Of `final_rows`."""
    return _token_and_position(rows)[0]


def logits(rows: Tensor, echoes: bool) -> Tensor:
    chosen = next_token(*_token_and_position(rows), echoes)
    return (_tables(rows.device).vocabulary == chosen[:, None]).float().mul_(30)
