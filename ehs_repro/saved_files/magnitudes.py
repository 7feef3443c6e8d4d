"""Finds vectors whose values are far larger or smaller than any model's hidden states."""

from typing import Any, NamedTuple

import numpy as np

_SAMPLED_VALUES = 16
# Massive activations are a few values of a vector, so they do not move its median. In SmolLM2 and
# GPT-2, no vector's median is more than 12 times away from that of its column.
_SUSPICIOUS_RATIO, _IMPOSSIBLE_RATIO = 2.0**10, 2.0**16
_USUAL_MEDIANS = (2.0**-11, 2.0**11)
_SUSPICIOUSLY_LARGE = 2.0**16
_IMPOSSIBLY_SMALL = 2.0**-40


class Outliers(NamedTuple):
    """Each field is a mask over the file's rows."""

    suspicious: Any
    impossible: Any
    """A subset of `suspicious`."""


def sampled_medians(magnitudes: Any) -> Any:
    """Estimate the median of each vector of [rows, columns, hidden] from a few of its values."""
    step = max(magnitudes.shape[2] // _SAMPLED_VALUES, 1)
    sample = np.sort(magnitudes[:, :, ::step][:, :, :_SAMPLED_VALUES], axis=2)
    return sample[:, :, sample.shape[2] // 2]


def large_and_small_rows(medians: Any) -> tuple[Outliers, Outliers]:
    """Compare each vector's median magnitude, [rows, columns], with the usual one of its column."""
    low, high = _USUAL_MEDIANS
    medians = np.where(np.isfinite(medians) & (medians > 0), medians, np.nan)
    is_usual = (medians >= low) & (medians <= high)
    usual = [
        np.median(column[kept]) if kept.any() else np.nan
        for column, kept in zip(medians.T, is_usual.T, strict=True)
    ]
    ratios = medians / np.array(usual)
    has_no_usual_row = ~is_usual.any(axis=0)
    large = Outliers(
        ((ratios >= _SUSPICIOUS_RATIO) | (has_no_usual_row & (medians > _SUSPICIOUSLY_LARGE))).any(
            axis=1
        ),
        (ratios >= _IMPOSSIBLE_RATIO).any(axis=1),
    )
    # The first column may be the embedding, which for an untrained token is about 1e-21.
    later = slice(1 if medians.shape[1] > 1 else 0, None)
    is_negligible = medians < _IMPOSSIBLY_SMALL
    small = Outliers(
        ((ratios <= 1 / _SUSPICIOUS_RATIO) | is_negligible)[:, later].any(axis=1),
        ((ratios <= 1 / _IMPOSSIBLE_RATIO) | is_negligible)[:, 1:].any(axis=1),
    )
    return large, small
