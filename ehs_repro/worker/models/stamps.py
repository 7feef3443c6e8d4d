"""Encodes a hidden state's origin in its values, and decodes it, for the weightless test models.

Such a "stamped" vector starts with nine base-128 digits that encode its token, position, layer and
context, where the context is a hash of the tokens so far. The other elements are pseudo-random
values seeded by those four numbers, with any sign, any mantissa and nearly any exponent. As a
result no part of a vector can be mistaken for another, and a cast to a narrower type changes the
vector. Every value is exact in bfloat16.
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
# Exponents range from -100 to 100, so that the sum of a vector does not overflow.
_EXPONENTS = 100
_EXACT_SUM = 64
_ROWS_AT_ONCE = 512  # More rows would not fit in the CPU's cache.
_CHOICES = 256  # The number of rows in each lookup table.
# A multiplicative hash constant: the top bits of its multiples modulo 2**64 are evenly spread.
_GOLDEN = 0x61C8864680B583EB
_DIGIT_SHIFTS = [7, 0, 28, 21, 14, 0, 49, 42, 35]
"""Each digit's bit offset in the integer that packs the token, position and context."""


class _Tables(NamedTuple):
    """The constant tensors from which the test model's pseudo-random hidden states are built.

    `signs`, `wide_bits` and `narrow_bits` each hold three lookup tables of 256 random rows.
    Combining one row from each table gives one of 16 million vectors.
    """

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
    # RandomState produces the same numbers in every NumPy release.
    draw = np.random.RandomState(0).randint
    signs = draw(2, size=(3 * _CHOICES, FEATURES)) * 2 - 1
    # The mask keeps the sign and mantissa bits of a bfloat16.
    wide = draw(2**16, size=(3 * _CHOICES, HIDDEN_SIZE)) & 0x807F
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


def _hashed_rows(seeds: Tensor, rows: Tensor, tables: _Tables) -> Tensor:
    """Return three pseudo-randomly chosen rows for each seed, as [3, seeds, width].

    `rows` is three lookup tables of 256 rows each, concatenated. A hash of the seed picks one row
    from each table.
    """
    choices = (seeds * _GOLDEN >> tables.choice_shifts) & (_CHOICES - 1)
    return rows[choices + tables.table_starts]


def features(tokens: Tensor, positions: Tensor) -> Tensor:
    """Return a pseudo-random vector of 1s and -1s for each token and position.

    The model uses these as attention values with uniform weights, so attention outputs their mean
    over the tokens so far.
    """
    tables = _tables(tokens.device)
    a, b, c = _hashed_rows(tokens.long() + 1021 * positions.long(), tables.signs, tables)
    return a * b * c


def context_from_sums(sums: Tensor) -> Tensor:
    """Return a hash of each token's prefix, computed from its row of `sums`.

    A row is the sum of the pseudo-random vectors of 1s and -1s (see `features`) of all tokens up to
    that one. The sums are clamped to the range in which they can be recovered exactly from a
    bfloat16 mean.
    """
    weighted = sums.clamp(-_EXACT_SUM, _EXACT_SUM).long() * _tables(sums.device).weights
    return weighted.sum(-1) % _BASE**3


def context_from_means(means: Tensor, positions: Tensor) -> Tensor:
    """Return a hash of each token's prefix, computed from the attention output `means`.

    Attention averages a pseudo-random vector of 1s and -1s (see `features`) over the tokens so far.
    A wrong KV-cache entry therefore changes the hash.
    """
    sums = means.float().nan_to_num(0, 0, 0).clamp_(-1, 1).mul_(positions.unsqueeze(1) + 1)
    return context_from_sums(sums.round_())


def contexts(tokens: Tensor) -> Tensor:
    """Return the prefix hash that the hidden state at each position of `tokens` should encode.

    The hash at a position covers all the tokens up to and including that position.
    """
    return context_from_sums(features(tokens, torch.arange(len(tokens))).cumsum(0))


def _digits(token: Tensor, position: Tensor, context: Tensor | int, tables: _Tables) -> Tensor:
    """Encode token, position and prefix hash (`context`) as nine base-128 digits per row.

    The digits are returned as bfloat16 bit patterns. The caller fills in the digit for the layer.
    """
    packed = token % _BASE**2 | position % _BASE**3 << 14 | context % _BASE**3 << 35
    return tables.digit_bits[(packed[:, None] >> tables.digit_shifts) & (_BASE - 1)]


def stamped_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    """Return hidden states that encode their own origin, as [tokens, layers, hidden].

    Each vector encodes its token, position, layer and `context`, a hash of the tokens so far. No
    element is zero. `is_narrow` limits the exponents, so that the values are in range for any float
    type.
    """
    if tokens.numel() > _ROWS_AT_ONCE:
        parts = zip(*(x.split(_ROWS_AT_ONCE) for x in (tokens, positions, context)), strict=True)
        return torch.cat([stamped_rows(t, p, c, layers, is_narrow) for t, p, c in parts])
    t, p, c, numbers = map(Tensor.long, (tokens, positions, context, layers))
    tables = _tables(tokens.device)
    seeds = numbers + 67 * (t + 1021 * (p + 32771 * c))[:, None]
    table = tables.narrow_bits if is_narrow else tables.wide_bits
    first, second, third = _hashed_rows(seeds.reshape(-1), table, tables)
    bits = (first ^ second ^ third).reshape(*seeds.shape, HIDDEN_SIZE)
    bits[..., :_DIGITS] = _digits(t, p, c, tables)[:, None]
    bits[..., _LAYER_DIGIT] = tables.digit_bits[numbers % _BASE]
    return bits.view(torch.bfloat16)


def constant_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    """Return the `constant` test model's hidden states, as [tokens, layers, hidden].

    Every element of a vector equals its layer id, or -1 if the token is the padding token. The
    unused parameters make the signature match that of `stamped_rows`.
    """
    values = torch.where(tokens[:, None] == PADDING_TOKEN, CONSTANT_PADDING, layers)
    return values.to(torch.bfloat16)[..., None].repeat(1, 1, HIDDEN_SIZE)


def _decode_digits(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the token, position, layer and prefix hash in each row's first nine values."""
    digit = (rows[:, :_DIGITS].float().nan_to_num(0, 0, 0).clamp(0, 256).long() - 1).unbind(1)
    position, context = (
        (digit[at] * _BASE + digit[at + 1]) * _BASE + digit[at + 2] for at in (2, 6)
    )
    return digit[0] * _BASE + digit[1], position, digit[_LAYER_DIGIT], context


def read_stamp(vector: Tensor) -> Stamp | None:
    """Return the token, position, layer and prefix hash that a hidden-state vector encodes.

    Return None unless every element equals what `stamped_rows` produces for those values.
    """
    token, position, layer, context = _decode_digits(vector[None])
    if not (stamped_rows(token, position, context, layer)[0, 0] == vector).all():
        return None
    return Stamp(int(token), int(position), int(layer), int(context))


def final_rows(tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the model's final hidden states, from which `logits` computes the next token.

    The first five elements of a row encode its token and position. The other elements are zero.
    """
    bits = _digits(tokens.long(), positions.long(), 0, _tables(tokens.device))[:, :5]
    return torch.constant_pad_nd(bits, (0, HIDDEN_SIZE - 5)).view(torch.bfloat16)


def _token_and_position(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the token and the position that each of the model's final hidden states encodes."""
    digit = rows[:, :5].float().nan_to_num(0, 0, 0).long() - 1
    position = (digit[:, 2] * _BASE + digit[:, 3]) * _BASE + digit[:, 4]
    return digit[:, 0] * _BASE + digit[:, 1], position


def tokens_in(rows: Tensor) -> Tensor:
    """Return the token encoded in each row of `rows`, which `final_rows` produced."""
    return _token_and_position(rows)[0]


def logits(rows: Tensor, echoes: bool) -> Tensor:
    """Return logits that select the correct next token, given the model's final hidden states.

    With `echoes`, the next token is always the same as the current one.
    """
    chosen = next_token(*_token_and_position(rows), echoes)
    return (_tables(rows.device).vocabulary == chosen[:, None]).float().mul_(30)
