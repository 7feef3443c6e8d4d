"""Looks for the tokens that a file's wrong rows belong to, among its own and its neighbours'.

A match shows both that the file is damaged and that the model is the one that made the corpus.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..reference import visit_states

_ROWS_TO_MATCH = 3
_MOST_WINDOWS = 4


@dataclass
class Window:
    """A few consecutive wrong rows of one file."""

    path: str
    first_row: int
    tokens: list[int]
    saved: torch.Tensor
    """[rows, columns, hidden]."""


def windows_of(path: str, tokens: list[int], saved: torch.Tensor, wrong: list[int]) -> list[Window]:
    """Return several, since a file's rows may come from more than one request."""
    last = _ROWS_TO_MATCH - 1
    starts = [row for row, end in zip(wrong, wrong[last:], strict=False) if end - row == last]
    chosen = starts[:: len(starts) // _MOST_WINDOWS + 1]
    spans = (slice(row, row + _ROWS_TO_MATCH) for row in chosen)
    return [Window(path, span.start, tokens[span], saved[span].clone()) for span in spans]


class Match(NamedTuple):
    window: Window
    position: int
    """Of the window's first row, among the tokens that it belongs to."""
    states: list[int]
    """The model's state that each column holds."""


def find_windows(
    model: Any, tokens: list[int], windows: list[Window], tolerance: float
) -> Iterator[Match]:
    """Yield the windows that hold the model's states for some of these tokens."""
    shapes = [(*each.saved.shape[:2], len(tokens)) for each in windows]
    distances = [torch.full(shape, torch.inf) for shape in shapes]
    nearest_states = [torch.zeros(shape, dtype=torch.int16) for shape in shapes]

    def measure(number: int, state: torch.Tensor) -> None:
        state = state.float().cpu()
        lengths = state.norm(dim=1).clamp_min(1e-6)
        for window, best, nearest in zip(windows, distances, nearest_states, strict=True):
            distance = torch.cdist(window.saved, state[None]) / lengths
            nearest[distance < best] = number
            torch.fmin(best, distance, out=best)

    visit_states(model, tokens, measure, skip_logits=True)
    for window, best, nearest in zip(windows, distances, nearest_states, strict=True):
        fits = best.amax(dim=1) <= tolerance
        for position in fits[0, : max(len(tokens) - _ROWS_TO_MATCH + 1, 0)].nonzero().flatten():
            span = slice(start := int(position), start + _ROWS_TO_MATCH)
            if fits[:, span].diagonal().all() and tokens[span] != window.tokens:
                yield Match(window, start, nearest[-1, :, span.stop - 1].tolist())
                break
