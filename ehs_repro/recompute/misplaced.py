"""Finds the request and position whose hidden states a file's wrong rows really are.

The rows are searched for among the model's states for the file's own tokens, and for the tokens of
files written at about the same time. A match proves both that the file is damaged and that the
files were generated with this model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..reference import visit_states

_ROWS_TO_MATCH = 3
_MAX_WINDOWS = 4


@dataclass
class Window:
    """Three consecutive rows of one file that differ from what the model computes for them."""

    path: str
    first_row: int
    tokens: list[int]
    saved: torch.Tensor
    """The saved values, as [rows, saved layers, hidden]."""


def windows_of(path: str, tokens: list[int], saved: torch.Tensor, wrong: list[int]) -> list[Window]:
    """Return up to four groups of three consecutive rows, spread over the row numbers in `wrong`.

    `tokens` and `saved` are the file's token ids and hidden states. Several groups are needed,
    because the wrong rows may come from more than one request.
    """
    last = _ROWS_TO_MATCH - 1
    starts = [row for row, end in zip(wrong, wrong[last:], strict=False) if end - row == last]
    chosen = starts[:: len(starts) // _MAX_WINDOWS + 1]
    spans = (slice(row, row + _ROWS_TO_MATCH) for row in chosen)
    return [Window(path, span.start, tokens[span], saved[span].clone()) for span in spans]


class Match(NamedTuple):
    """A place in a token sequence where the model computes the values of some misplaced rows."""

    window: Window
    position: int
    """The position in that sequence at which the window's first row belongs."""
    states: list[int]
    """For each of the window's saved layers, the layer id of the model that it matches."""


def find_windows(
    model: Any, tokens: list[int], windows: list[Window], tolerance: float
) -> Iterator[Match]:
    """Run the model on `tokens`, and yield a Match for each of `windows` found in its states.

    A window is three consecutive wrong rows of a saved file. Each of its vectors must be within the
    relative distance `tolerance` of some layer's state. A position where `tokens` has the window's
    own token ids does not count as a match.
    """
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
