"""What the weightless models put in a row. Every value is exact in bfloat16."""

import torch

from .base import Stamp
from .tokens import PADDING_TOKEN, VOCAB_SIZE, next_token

HIDDEN_SIZE = 256
CONSTANT_PADDING = -1
_BASE = 128
_FIELDS = 8


def stamped_rows(tokens: torch.Tensor, positions: torch.Tensor, layer: int) -> torch.Tensor:
    """Eight fields, repeated across the row. No field is zero, so no part of a row is."""
    tokens, positions = tokens.long(), positions.long()
    digits = [tokens // _BASE, tokens % _BASE, positions // _BASE**2, positions // _BASE % _BASE]
    digits += [positions % _BASE, positions * 0 + layer, (tokens + positions) % _BASE, tokens % 7]
    return (torch.stack(digits, dim=1) + 1).to(torch.bfloat16).repeat(1, HIDDEN_SIZE // _FIELDS)


def constant_rows(tokens: torch.Tensor, positions: torch.Tensor, layer: int) -> torch.Tensor:
    values = torch.where(tokens == PADDING_TOKEN, CONSTANT_PADDING, layer)
    return values.to(torch.bfloat16)[:, None].repeat(1, HIDDEN_SIZE)


def _unstamp(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    digit = (rows[:, :_FIELDS].float().nan_to_num(0, 0, 0).long() - 1).unbind(1)
    return digit[0] * _BASE + digit[1], (digit[2] * _BASE + digit[3]) * _BASE + digit[4], digit[5]


def read_stamps(rows: torch.Tensor) -> list[Stamp | None]:
    """None for a row that is not exactly some stamp."""
    tokens, positions, layers = _unstamp(rows)
    restamped = stamped_rows(tokens, positions, 0).float()
    restamped[:, 5::_FIELDS] += layers[:, None]
    exact = (restamped == rows).all(dim=1) & (tokens >= 0)
    fields = zip(tokens.tolist(), positions.tolist(), layers.tolist(), strict=True)
    return [Stamp(*each) if ok else None for each, ok in zip(fields, exact.tolist(), strict=True)]


def logits(rows: torch.Tensor, echoes: bool) -> torch.Tensor:
    tokens, positions, _ = _unstamp(rows)
    chosen = next_token(tokens, positions, echoes)
    return (torch.arange(VOCAB_SIZE, device=rows.device) == chosen[:, None]).float() * 30
