"""What the weightless models put in a row. Every value is exact in bfloat16.

A stamped row starts with nine small digits that spell its token, position, layer and
context. Each later element is a hash of those and of its own index, with any sign, any
mantissa and nearly any exponent. So no part of a row can stand in for another, and no
narrower type can hold it.
"""

import torch
from torch import Tensor

from .base import Stamp
from .tokens import PADDING_TOKEN, VOCAB_SIZE, next_token

HIDDEN_SIZE = 256
FEATURES = 64
CONSTANT_PADDING = -1
_BASE = 128
_DIGITS = 9
_PRIME = 2**31 - 1
_EXPONENTS = 100  # To either side of 1, which leaves room to sum a row.
_EXACT_SUM = 64
_ROWS_AT_ONCE = 256  # More would not fit the processor's cache.


def _scattered(seeds: Tensor, count: int) -> Tensor:
    """`count` unrelated numbers below the prime for each seed."""
    lanes = torch.arange(1, count + 1, device=seeds.device)
    mixed = (seeds[..., None] % _PRIME + lanes) * (lanes**3 * 48271 % _PRIME) % _PRIME
    return (mixed * mixed + mixed) % _PRIME


def features(tokens: Tensor, positions: Tensor) -> Tensor:
    """1 or -1. Attention that weighs all alike gives their mean over the tokens so far."""
    return (_scattered(positions.long() * 1021 + tokens, FEATURES) >> 9 & 1) * 2 - 1


def context_from_sums(sums: Tensor) -> Tensor:
    """Sums are clamped to where a mean in bfloat16 still tells them exactly."""
    weights = _scattered(sums.new_ones(()), FEATURES)
    return (sums.clamp(-_EXACT_SUM, _EXACT_SUM) * weights).sum(-1) % _PRIME % _BASE**3


def context_from_means(means: Tensor, positions: Tensor) -> Tensor:
    sums = means.float().nan_to_num(0, 0, 0).clamp(-1, 1) * (positions[:, None] + 1)
    return context_from_sums(sums.round().long())


def contexts(tokens: Tensor) -> Tensor:
    return context_from_sums(features(tokens, torch.arange(len(tokens))).cumsum(0))


def stamped_rows(
    tokens: Tensor, positions: Tensor, context: Tensor, layers: Tensor, is_narrow: bool = False
) -> Tensor:
    """[tokens, layers, hidden]. No element is zero. Narrow ones fit any type of float."""
    if len(tokens) > _ROWS_AT_ONCE:
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(tokens), _ROWS_AT_ONCE))
        return torch.cat(
            [stamped_rows(tokens[p], positions[p], context[p], layers, is_narrow) for p in parts]
        )
    t, p, c, layer = torch.broadcast_tensors(
        tokens.long()[:, None], positions.long()[:, None], context[:, None], layers
    )
    packed = torch.stack([t >> 7, t, p >> 14, p >> 7, p, layer, c >> 14, c >> 7, c], dim=-1)
    digits = (packed % _BASE + 1).to(torch.bfloat16)
    bits = _scattered(((c * 32771 + p) * 1021 + t) * 67 + layer, HIDDEN_SIZE - _DIGITS)
    exponent = (bits >> 8) % (2 * _EXPONENTS + 1) + 127 - _EXPONENTS
    exponent = exponent % 2 + 127 + 6 if is_narrow else exponent
    pattern = (exponent << 7 | bits & 127) - (bits << 8 & 0x8000)
    return torch.cat([digits, pattern.to(torch.int16).view(torch.bfloat16)], dim=-1)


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
    return digit[0] * _BASE + digit[1], position, digit[5], context


def read_stamp(vector: Tensor) -> Stamp | None:
    """None for a vector that is not exactly some stamp."""
    token, position, layer, context = _spelled(vector[None])
    if not (stamped_rows(token, position, context, layer)[0, 0] == vector).all():
        return None
    return Stamp(int(token), int(position), int(layer), int(context))


def final_rows(tokens: Tensor, positions: Tensor) -> Tensor:
    """What the logits are computed from. Only its first digits are read."""
    t, p = tokens.long(), positions.long()
    digits = torch.stack([t >> 7, t, p >> 14, p >> 7, p], dim=-1) % _BASE + 1
    return torch.nn.functional.pad(digits.to(torch.bfloat16), (0, HIDDEN_SIZE - 5))


def token_and_position(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of `final_rows`."""
    digit = (rows[:, :5].float().nan_to_num(0, 0, 0).long() - 1).unbind(1)
    return digit[0] * _BASE + digit[1], (digit[2] * _BASE + digit[3]) * _BASE + digit[4]


def logits(rows: Tensor, echoes: bool) -> Tensor:
    chosen = next_token(*token_and_position(rows), echoes)
    return (torch.arange(VOCAB_SIZE, device=rows.device) == chosen[:, None]).float() * 30
