"""Reads a damaged file again to summarize its values for a heat map in the HTML report."""

import numpy as np

from ..formats.audit_results import Picture
from ..saved_files import layouts
from ..saved_files.layouts.sample import CannotJudgeError, DamagedError

_MAX_BANDS, _MAX_COLUMNS = 128, 32


def picture_of(path: str) -> Picture | None:
    """Return a heat map of the file's mean magnitudes, or None if no rows can be read."""
    try:
        with layouts.opened(path) as sample, np.errstate(all="ignore"):
            pieces = [
                np.abs(piece[:, :_MAX_COLUMNS]).mean(axis=2, dtype=float)
                for piece in sample.values()
            ]
    except (OSError, ValueError, RecursionError, DamagedError, CannotJudgeError):
        return None
    if not pieces:
        return None
    sizes = np.concatenate(pieces)
    usable = np.log(sizes[np.isfinite(sizes) & (sizes > 0)])
    low, high = (usable.min(), usable.max()) if usable.size else (0, 0)

    def shade(band: np.ndarray) -> float | str:
        if not np.isfinite(band).all():
            return "nan"
        return float((np.log(band).mean() - low) / max(high - low, 1)) if band.all() else "zero"

    bands = min(len(sizes), _MAX_BANDS)
    return Picture(len(sizes), [[*map(shade, np.array_split(column, bands))] for column in sizes.T])
