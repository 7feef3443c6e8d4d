"""What one file's values show by themselves, a piece at a time."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from ..formats.row_ranges import RowRanges
from .layouts.sample import FLOATS, Sample, as_floats
from .magnitudes import large_and_small_rows, sampled_medians
from .padding import Padding, end_runs

_SHARE_OF_ZEROS = 0.45
_LEAST_HIDDEN = 16  # In fewer elements, zeros may be chance.
# fp8 rounds to zero what is under 0.001 of its scale. Values of this size are safely above that.
_CLEAR_OF_UNDERFLOW = 0.1
_OUTLYING_SCALE = 4
# The largest activations of real models are under a million.
_HUGE = 2.0**32
# A rank's shard of a vector holds a whole stretch. In healthy states no stretch is of one value.
_STRETCH, _STRETCH_OF_A_SHORT_VECTOR, _SHORT_VECTOR = 16, 8, 512
_MOST_LAYERS = 16


def has_outlying_scale(scales: Any) -> Any:
    """By row. A massive activation leaves the rest of its row no bits."""
    scales = scales.ravel()
    sound = scales[np.isfinite(scales) & (scales > 0)]
    return scales > _OUTLYING_SCALE * (np.median(sound) if sound.size else np.inf)


def _layers_with_a_copy(sample: Sample) -> int:
    """Into how many equal parts its first rows fall, of which two are the same. Otherwise 1."""
    (_, bits), width = next(sample.pieces()), sample.shape[2]
    for count in range(2, min(width // _LEAST_HIDDEN, _MOST_LAYERS) + 1):
        parts = np.split(bits, count, axis=2) if width % count == 0 else []
        filled = [part.tobytes() for part in parts if part.any()]
        if len(set(filled)) < len(filled):
            return count
    return 1


def _flat_stretches(bits: Any) -> tuple[Any, Any, Any]:
    """The row, column and value of each stretch whose elements all have the same bits."""
    hidden = bits.shape[2]
    size = _STRETCH if hidden >= _SHORT_VECTOR else _STRETCH_OF_A_SHORT_VECTOR
    stretches = bits[:, :, : hidden - hidden % size].reshape(*bits.shape[:2], hidden // size, size)
    ends_agree = stretches[..., 0] == stretches[..., -1]
    likely = np.unravel_index(np.flatnonzero(ends_agree), ends_agree.shape)
    values = stretches[likely]
    is_flat = (values == values[:, :1]).all(axis=1)
    return likely[0][is_flat], likely[1][is_flat], values[is_flat, 0]


class ValueCheck:
    def __init__(self, sample: Sample, tokens: Any, padding: Padding) -> None:
        """`tokens` is None unless there is one for each row."""
        self._tokens, self._padding = tokens, padding
        self._sample, self._type, self._scales = sample, FLOATS[sample.dtype], sample.scales()
        rows, columns, _ = sample.shape
        columns = _layers_with_a_copy(sample) if sample.is_unsplit else columns
        self._nan, self._inf, self._partly_zero, self._first_zero = np.zeros((4, rows), bool)
        self._constant = np.zeros(rows, bool)
        self._zero_vectors = np.zeros(rows, np.uint16)
        self._peaks = np.zeros(columns, f"<u{self._type.width}")
        self._row_peaks = np.zeros(rows, self._peaks.dtype)
        self._medians = np.zeros((rows, columns), self._peaks.dtype)
        self._copies = [list(range(columns))] if columns > 1 else []
        """Groups of columns that have been equal so far."""

    def _split_copies(self, bits: Any) -> None:
        groups = defaultdict(list)
        for number, group in enumerate(self._copies):
            for column in group:
                groups[number, hashlib.sha1(bits[:, column].copy()).digest()].append(column)
        self._copies = [group for group in groups.values() if group[1:]]

    def take(self, first: int, bits: Any) -> None:
        """It clears the signs of `bits`."""
        bits = bits.reshape(len(bits), len(self._peaks), -1)
        hidden, here = bits.shape[2], slice(first, first + len(bits))
        self._split_copies(bits)
        rows, columns, values = _flat_stretches(bits if hidden >= _LEAST_HIDDEN else bits[:0])
        no_sign = (1 << 8 * self._type.width - 1) - 1
        sizes = np.bitwise_and(bits, no_sign, out=bits)
        peaks = sizes.max(axis=2)
        self._peaks = np.maximum(self._peaks, peaks.max(axis=0))
        self._row_peaks[here] = peaks.max(axis=1)
        self._medians[here] = sampled_medians(sizes)
        if peaks.max() >= (self._type.infinity or self._type.least_nan):
            self._nan[here] = (peaks >= self._type.least_nan).any(axis=1)
            self._inf[here] = (sizes == self._type.infinity).any(axis=(1, 2))
        is_zero = values & no_sign == 0
        self._constant[first + rows[~is_zero]] = True
        if is_zero.any() or sizes.size - np.count_nonzero(sizes) >= _SHARE_OF_ZEROS * hidden:
            has_zero_stretch = np.zeros(peaks.shape, bool)
            has_zero_stretch[rows[is_zero], columns[is_zero]] = True
            self._take_zeros(here, sizes, has_zero_stretch)

    def _take_zeros(self, here: slice, sizes: Any, has_zero_stretch: Any) -> None:
        hidden, kept = sizes.shape[2], np.count_nonzero(sizes, axis=2)
        self._zero_vectors[here] = (kept == 0).sum(axis=1)
        self._first_zero[here] = kept[:, 0] == 0
        if hidden < _LEAST_HIDDEN:
            return
        partly = (kept > 0) & (has_zero_stretch | (kept <= (1 - _SHARE_OF_ZEROS) * hidden))
        if self._type.width == 1:
            clear = (as_floats(sizes, self._sample.dtype) >= _CLEAR_OF_UNDERFLOW).sum(axis=2)
            partly &= 2 * clear > kept
        self._partly_zero[here] = partly.any(axis=1)

    def _as_values(self, bits: Any) -> Any:
        """Convert [rows, columns] of magnitudes' bits to floats, with any fp8 scales applied."""
        with np.errstate(all="ignore"):
            values = as_floats(bits, self._sample.dtype).astype(float)
            return values if self._scales is None else values * self._scales[:, 0]

    def _first_column_may_be_zero(self) -> bool:
        """As an embedding may be: for the one token that pads, or by fp8's underflow."""
        if self._type.width == 1 and as_floats(self._peaks[:1], self._sample.dtype)[0] < 1:
            return True
        if (tokens := self._tokens) is None:
            return False
        return bool(np.array_equal(tokens == tokens[self._first_zero.argmax()], self._first_zero))

    def _zero_rows_and_columns(self) -> tuple[Any, Any]:
        columns, zero_columns = len(self._peaks), self._peaks == 0
        counts, zero = self._zero_vectors.astype(int), self._zero_vectors == columns
        if columns > 1 and self._first_zero.any() and self._first_column_may_be_zero():
            counts, zero_columns[0] = counts - self._first_zero, False
        if self._scales is not None:
            counts[has_outlying_scale(self._scales)] = 0
        return zero | (counts > zero_columns.sum()), zero_columns

    def _report_rows(self, scanned: Scanned, kind: str, rows: Any, certain: Any = True) -> None:
        """`certain` may be a mask of the rows that no healthy file could have."""
        if rows.any():
            is_in_real_rows = (rows & ~self._padding.possible).any()
            is_certain = bool((rows & certain & ~self._padding.possible).any())
            detail = "" if is_in_real_rows else "they may be padding"
            scanned.report(kind, detail, RowRanges.from_mask(rows), is_certain)

    def _report_columns(self, scanned: Scanned, zero_columns: Any) -> None:
        for column in np.flatnonzero(zero_columns).tolist():
            scanned.report("zero-layer", f"column {column}")
        for one, *others in self._copies:
            for other in others if self._peaks[one] else ():
                scanned.report("duplicate-columns", f"columns {one} and {other}")

    def _note_zeroed_end(self, scanned: Scanned, zero: Any) -> None:
        for run in end_runs(self._tokens) if self._tokens is not None else ():
            if zero[run].all() and zero.sum() == run.stop - run.start:
                scanned.zeroed_end = int(self._tokens[run.start]), int(zero.sum())

    def report(self, scanned: Scanned) -> Any:
        """Add the findings. Return a mask of the rows that are not worth comparing with others."""
        zero, zero_columns = self._zero_rows_and_columns()
        is_real = ~self._padding.declared
        if zero[self._padding.without_loss].all():
            is_real &= ~self._padding.without_loss
        is_finite = ~(self._nan | self._inf)
        if self._scales is not None:
            has_scale = (np.isfinite(self._scales) & (self._scales > 0)).ravel()
            self._report_rows(scanned, "bad-scale", ~has_scale & is_real)
            is_finite &= has_scale
        past_any_model = self._as_values(self._row_peaks[:, None])[:, 0] >= _HUGE
        large, small = large_and_small_rows(self._as_values(self._medians))
        huge = (past_any_model | large.suspicious) & is_finite & is_real
        # NaN in padding is reported, in doubt, since a loss that is masked by zero is still NaN.
        self._report_rows(scanned, "nan", self._nan)
        self._report_rows(scanned, "inf", self._inf)
        self._report_rows(scanned, "huge", huge, past_any_model | large.impossible)
        self._report_rows(scanned, "tiny", small.suspicious & is_finite & is_real, small.impossible)
        self._report_rows(scanned, "constant", self._constant & is_finite & is_real & ~huge)
        self._report_rows(scanned, "zero-rows", zero & is_real)
        self._report_rows(scanned, "partly-zero", self._partly_zero & is_real)
        self._note_zeroed_end(scanned, zero)
        if not (zero | self._nan).all():
            self._report_columns(scanned, zero_columns)
        return ~is_finite | zero | self._constant | self._partly_zero | zero_columns.any()
