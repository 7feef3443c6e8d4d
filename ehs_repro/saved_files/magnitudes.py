"""Finds a saved file's hidden-state vectors whose values are implausibly large or small."""

from typing import Any, NamedTuple

import numpy as np

_SAMPLED_VALUES = 16
# A massive activation affects only a few values of a vector, so it does not move the vector's
# median. In SmolLM2 and GPT-2, every vector's median is within a factor of 12 of its layer's.
_SUSPICIOUS_RATIO, _IMPOSSIBLE_RATIO = 2.0**10, 2.0**16
_PLAUSIBLE_MEDIANS = (2.0**-11, 2.0**11)
_SUSPICIOUSLY_LARGE = 2.0**16
_IMPOSSIBLY_SMALL = 2.0**-40


class Outliers(NamedTuple):
    """The rows of a file whose values are too large, or too small. Each field is a row mask."""

    suspicious: Any
    """The rows to report."""
    impossible: Any
    """The suspicious rows that are so extreme that no healthy file could contain them."""


def sampled_medians(magnitudes: Any) -> Any:
    """Return the median magnitude of each vector, as [tokens, saved layers].

    `magnitudes` is [tokens, saved layers, hidden]. Each median is estimated from 16 evenly spaced
    values of the vector.
    """
    step = max(magnitudes.shape[2] // _SAMPLED_VALUES, 1)
    sample = np.sort(magnitudes[:, :, ::step][:, :, :_SAMPLED_VALUES], axis=2)
    return sample[:, :, sample.shape[2] // 2]


def large_and_small_rows(medians: Any) -> tuple[Outliers, Outliers]:
    """Return the rows whose values are too large, and the rows whose values are too small.

    `medians` is each vector's median magnitude, as [tokens, saved layers]. A row is suspicious if
    one of its medians is at least 1,024 times above or below the typical median of that layer in
    this file. So is a row with a median under 2**-40, or over 2**16 in a layer that has no
    plausible median at all. The first of several saved layers is never too small, because it may
    hold the embeddings of untrained tokens.
    """
    low, high = _PLAUSIBLE_MEDIANS
    medians = np.where(np.isfinite(medians) & (medians > 0), medians, np.nan)
    is_plausible = (medians >= low) & (medians <= high)
    typical = [
        np.median(column[kept]) if kept.any() else np.nan
        for column, kept in zip(medians.T, is_plausible.T, strict=True)
    ]
    ratios = medians / np.array(typical)
    has_no_plausible_row = ~is_plausible.any(axis=0)
    large = Outliers(
        (
            (ratios >= _SUSPICIOUS_RATIO) | (has_no_plausible_row & (medians > _SUSPICIOUSLY_LARGE))
        ).any(axis=1),
        (ratios >= _IMPOSSIBLE_RATIO).any(axis=1),
    )
    # The first saved layer may hold embeddings, and an untrained token's embedding is about 1e-21.
    later = slice(1 if medians.shape[1] > 1 else 0, None)
    is_negligible = medians < _IMPOSSIBLY_SMALL
    small = Outliers(
        ((ratios <= 1 / _SUSPICIOUS_RATIO) | is_negligible)[:, later].any(axis=1),
        ((ratios <= 1 / _IMPOSSIBLE_RATIO) | is_negligible)[:, 1:].any(axis=1),
    )
    return large, small
