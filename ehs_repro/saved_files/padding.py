"""Finds the rows of a file that are padding, and so need not hold hidden states."""

from typing import Any, NamedTuple

import numpy as np

from .layouts.sample import Sample


class Padding(NamedTuple):
    """Each field is a mask over the file's rows."""

    declared: Any
    """The rows that the file's own masks show to be padding."""
    possible: Any
    """Those, and the rows at either end whose token ids look like padding."""
    without_loss: Any
    """The rows that the loss mask leaves out. Some tools save zeros for all of them."""


def end_runs(tokens: Any) -> list[slice]:
    """Return the runs of one token id that start and end the list, unless it is all one id."""
    changes = np.flatnonzero(np.diff(tokens)) + 1
    return [slice(0, changes[0]), slice(changes[-1], len(tokens))] if changes.size else []


def masked_out(mask: Any, rows: int) -> Any:
    """Return where the mask is zero. A mask that fits no row, or keeps none, masks nothing."""
    fits = mask is not None and len(mask) == rows and mask.any()
    return mask == 0 if fits else np.zeros(rows, bool)


def find_padding(sample: Sample, tokens: Any) -> Padding:
    rows = sample.shape[0]
    declared = masked_out(sample.attention_mask(), rows)
    without_loss = masked_out(sample.loss_mask(), rows)
    possible = declared.copy()
    for run in end_runs(tokens) if tokens is not None and len(tokens) == rows else ():
        is_repeated, has_no_loss = run.stop - run.start > 1, without_loss[run].all()
        declared[run] |= is_repeated and has_no_loss
        # A prompt's first token never has a loss, so there the loss mask says nothing.
        possible[run] |= is_repeated or (has_no_loss and run.start > 0) or tokens[run.start] <= 0
    return Padding(declared, possible, without_loss)
