"""Finds the rows of a file that are padding, and so need not hold hidden states."""

from typing import Any, NamedTuple

import numpy as np

from .layouts.sample import Sample


class Padding(NamedTuple):
    """The rows of a file that are, or may be, padding. Each field is a row mask."""

    declared: Any
    """The rows that the file's own masks show to be padding."""
    possible: Any
    """The rows that the masks show to be padding, plus rows at either end that look like padding.

    For example, a token id that is repeated at the end of the file looks like padding.
    """
    without_loss: Any
    """The rows where the loss mask is 0. Some tools save zeros for all of these rows."""


def end_runs(tokens: Any) -> list[slice]:
    """Return the slices of the leading and the trailing run of equal token ids.

    The list is empty if all the ids are equal.
    """
    changes = np.flatnonzero(np.diff(tokens)) + 1
    return [slice(0, changes[0]), slice(changes[-1], len(tokens))] if changes.size else []


def masked_out(mask: Any, rows: int) -> Any:
    """Return `rows` booleans that are True where `mask`, an attention or loss mask, is 0.

    All are False if the mask is None, has the wrong length or is 0 everywhere.
    """
    fits = mask is not None and len(mask) == rows and mask.any()
    return mask == 0 if fits else np.zeros(rows, bool)


def find_padding(sample: Sample, tokens: Any) -> Padding:
    """Find the padding rows from the file's attention mask, loss mask and token ids."""
    rows = sample.shape[0]
    declared = masked_out(sample.attention_mask(), rows)
    without_loss = masked_out(sample.loss_mask(), rows)
    possible = declared.copy()
    for run in end_runs(tokens) if tokens is not None and len(tokens) == rows else ():
        is_repeated, has_no_loss = run.stop - run.start > 1, without_loss[run].all()
        declared[run] |= is_repeated and has_no_loss
        # A prompt's first token never has a loss, so a 0 in the loss mask there does not suggest
        # padding.
        possible[run] |= is_repeated or (has_no_loss and run.start > 0) or tokens[run.start] <= 0
    return Padding(declared, possible, without_loss)
