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
_DIGITS, _LAYER_DIGIT = 9, 5
_SIGN_AND_MANTISSA = 0x807F
_PRIME = 2**31 - 1
_LANE_STEP = 8_388_593
_ODD_FACTORS = (0x2C1B3C6D, 0x297A2D39, 0x6F4F2A35)
_EXPONENTS = 100  # To either side of 1, which leaves room to sum a row.
_EXACT_SUM = 64
_ROWS_AT_ONCE = 256  # More would not fit the processor's cache.


def _scattered(seeds: Tensor, count: int) -> Tensor:
    """`count` unrelated int32 for each seed. Products wrap, as a remainder costs ten of them."""
    lanes = torch.arange(0, count * _LANE_STEP, _LANE_STEP, dtype=torch.int32, device=seeds.device)
    mixed = (seeds % _PRIME).int().mul_(_ODD_FACTORS[0]).unsqueeze(-1) ^ lanes
    mixed.mul_(_ODD_FACTORS[1])
    return mixed.bitwise_xor_(mixed >> 15).mul_(_ODD_FACTORS[2])


def features(tokens: Tensor, positions: Tensor) -> Tensor:
    """1 or -1. Attention that weighs all alike gives their mean over the tokens so far."""
    return _scattered(tokens.add(positions.long(), alpha=1021), FEATURES) >> 31 | 1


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
    t, p, c = tokens.long(), positions.long(), context
    spelled = torch.stack([t >> 7, t, p >> 14, p >> 7, p, p, c >> 14, c >> 7, c], dim=-1)
    seeds = t.add(p.add(c, alpha=32771), alpha=1021)
    bits = _scattered(layers.add(seeds[:, None], alpha=67), HIDDEN_SIZE) >> 8
    if is_narrow:
        exponent = (bits >> 16 & 1) + (127 + 6)
    else:
        exponent = ((bits >> 16 & 255) * (2 * _EXPONENTS + 1) >> 8) + (127 - _EXPONENTS)
    rows = (bits & _SIGN_AND_MANTISSA).add_(exponent, alpha=128).short().view(torch.bfloat16)
    rows[..., :_DIGITS] = (spelled % _BASE + 1)[:, None]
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
    digits = torch.stack([t >> 7, t, p >> 14, p >> 7, p], dim=-1) % _BASE + 1
    return torch.nn.functional.pad(digits.to(torch.bfloat16), (0, HIDDEN_SIZE - 5))


def token_and_position(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of `final_rows`."""
    digit = (rows[:, :5].float().nan_to_num(0, 0, 0).long() - 1).unbind(1)
    return digit[0] * _BASE + digit[1], (digit[2] * _BASE + digit[3]) * _BASE + digit[4]


def logits(rows: Tensor, echoes: bool) -> Tensor:
    chosen = next_token(*token_and_position(rows), echoes)
    return (torch.arange(VOCAB_SIZE, device=rows.device) == chosen[:, None]).float() * 30
