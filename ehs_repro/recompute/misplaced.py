"""Finds out which request and token position a file's wrong rows really belong to.

The wrong rows are compared with the hidden states that the model computes for the file's own
tokens, and for the tokens of files written at about the same time. A match at another position or
in another request proves that the file is damaged. It also rules out the other explanation for
wrong rows, that the file was generated with a different model.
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
    """Return up to four groups of three consecutive wrong rows of a file, as `Window` objects.

    `tokens` and `saved` are the file's token ids and hidden states, and `wrong` lists the numbers
    of its wrong rows. The groups are spread evenly over those rows, because the wrong values may
    come from more than one request.
    """
    last = _ROWS_TO_MATCH - 1
    starts = [row for row, end in zip(wrong, wrong[last:], strict=False) if end - row == last]
    chosen = starts[:: len(starts) // _MAX_WINDOWS + 1]
    spans = (slice(row, row + _ROWS_TO_MATCH) for row in chosen)
    return [Window(path, span.start, tokens[span], saved[span].clone()) for span in spans]


class Match(NamedTuple):
    """The place where a `Window` of three wrong rows really belongs.

    At that position of some token sequence, the model computes the values that the rows hold.
    """

    window: Window
    position: int
    """The position in that sequence at which the window's first row belongs."""
    states: list[int]
    """For each of the window's saved layers, the layer id of the model that it matches."""


def find_windows(
    model: Any, tokens: list[int], windows: list[Window], tolerance: float
) -> Iterator[Match]:
    """Run the model on `tokens`, and yield a Match for each of `windows` found in its states.

    A window is three consecutive wrong rows of a saved file. It is found at three consecutive
    positions if each of its vectors is within the relative distance `tolerance` of some layer's
    state there. Positions that have the same three token ids as the window are excluded. Only the
    first match of each window is yielded.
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
