"""Checks one file's values for NaN, infinity, zeros, constants, outliers and duplicate layers."""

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
_MIN_HIDDEN_SIZE = 16  # In a shorter vector, many zeros can occur by chance.
# fp8 rounds a value to zero if it is under about 0.001 times the row's scale. Values of this size,
# before scaling, are safely above that.
_CLEAR_OF_UNDERFLOW = 0.1
_OUTLYING_SCALE = 4
# The largest activations of real models are under a million.
_HUGE = 2.0**32
# Vectors are checked in aligned stretches, short enough that one tensor-parallel rank's shard
# contains a whole stretch. In healthy states, no stretch consists of a single repeated value.
_STRETCH, _STRETCH_OF_A_SHORT_VECTOR, _SHORT_VECTOR = 16, 8, 512
_MAX_LAYERS = 16


def has_outlying_scale(scales: Any) -> Any:
    """Return a mask of the rows whose fp8 scale is over 4 times the file's median scale.

    Such a row is not necessarily damaged. One very large activation sets its scale, which leaves
    almost no precision for its other values, so they may round to zero.
    """
    scales = scales.ravel()
    valid = scales[np.isfinite(scales) & (scales > 0)]
    return scales > _OUTLYING_SCALE * (np.median(valid) if valid.size else np.inf)


def _guess_layer_count(sample: Sample) -> int:
    """Guess how many layers are concatenated in each row, if two of those layers are identical.

    This is for files that do not record the count. It splits the first batch of rows into 2 to 16
    parts of equal width, and returns the first count that gives two identical nonzero parts. If
    none does, it returns 1, so that each row is checked as a single vector.
    """
    (_, bits), width = next(sample.pieces()), sample.shape[2]
    for count in range(2, min(width // _MIN_HIDDEN_SIZE, _MAX_LAYERS) + 1):
        parts = np.split(bits, count, axis=2) if width % count == 0 else []
        filled = [part.tobytes() for part in parts if part.any()]
        if len(set(filled)) < len(filled):
            return count
    return 1


def _constant_stretches(bits: Any) -> tuple[Any, Any, Any]:
    """Find the aligned groups of 16 values in a vector that are all bitwise equal.

    `bits` is [tokens, saved layers, hidden]. A vector of under 512 values is checked in groups of
    8. Return three arrays, with the token index, the layer index and the repeated value of each
    such group.
    """
    hidden = bits.shape[2]
    size = _STRETCH if hidden >= _SHORT_VECTOR else _STRETCH_OF_A_SHORT_VECTOR
    stretches = bits[:, :, : hidden - hidden % size].reshape(*bits.shape[:2], hidden // size, size)
    ends_agree = stretches[..., 0] == stretches[..., -1]
    likely = np.unravel_index(np.flatnonzero(ends_agree), ends_agree.shape)
    values = stretches[likely]
    is_constant = (values == values[:, :1]).all(axis=1)
    return likely[0][is_constant], likely[1][is_constant], values[is_constant, 0]


class ValueCheck:
    """Checks one file's hidden states for NaN, zeros, extreme values and duplicate layers.

    Call `add_rows` for each batch of rows, and then `report`.
    """

    def __init__(self, sample: Sample, tokens: Any, padding: Padding) -> None:
        """Prepare to check the opened file `sample`. `tokens` has one id per row, or is None."""
        self._tokens, self._padding = tokens, padding
        self._sample, self._type, self._scales = sample, FLOATS[sample.dtype], sample.scales()
        rows, columns, _ = sample.shape
        columns = _guess_layer_count(sample) if sample.has_unknown_layer_width else columns
        self._nan, self._inf, self._partly_zero, self._first_zero = np.zeros((4, rows), bool)
        self._constant = np.zeros(rows, bool)
        self._zero_vectors = np.zeros(rows, np.uint16)
        self._peaks = np.zeros(columns, f"<u{self._type.width}")
        self._row_peaks = np.zeros(rows, self._peaks.dtype)
        self._medians = np.zeros((rows, columns), self._peaks.dtype)
        self._copies = [list(range(columns))] if columns > 1 else []
        """Groups of saved layers that have been bitwise equal in all rows read so far."""

    def _split_copies(self, bits: Any) -> None:
        """Update the groups of saved layers that have been identical so far, given more rows.

        A group is split if its layers differ in `bits`, and groups of one are dropped.
        """
        groups = defaultdict(list)
        for number, group in enumerate(self._copies):
            for column in group:
                groups[number, hashlib.sha1(bits[:, column].copy()).digest()].append(column)
        self._copies = [group for group in groups.values() if group[1:]]

    def add_rows(self, first: int, bits: Any) -> None:
        """Collect statistics for the rows that start at row `first`, given as raw bits.

        This clears the sign bits of `bits` in place, so any other use of `bits` must come first.
        """
        bits = bits.reshape(len(bits), len(self._peaks), -1)
        hidden, here = bits.shape[2], slice(first, first + len(bits))
        self._split_copies(bits)
        rows, columns, values = _constant_stretches(
            bits if hidden >= _MIN_HIDDEN_SIZE else bits[:0]
        )
        no_sign = (1 << 8 * self._type.width - 1) - 1
        sizes = np.bitwise_and(bits, no_sign, out=bits)
        peaks = sizes.max(axis=2)
        self._peaks = np.maximum(self._peaks, peaks.max(axis=0))
        self._row_peaks[here] = peaks.max(axis=1)
        self._medians[here] = sampled_medians(sizes)
        if peaks.max() >= (self._type.infinity or self._type.lowest_nan):
            self._nan[here] = (peaks >= self._type.lowest_nan).any(axis=1)
            self._inf[here] = (sizes == self._type.infinity).any(axis=(1, 2))
        is_zero = values & no_sign == 0
        self._constant[first + rows[~is_zero]] = True
        if is_zero.any() or sizes.size - np.count_nonzero(sizes) >= _SHARE_OF_ZEROS * hidden:
            has_zero_stretch = np.zeros(peaks.shape, bool)
            has_zero_stretch[rows[is_zero], columns[is_zero]] = True
            self._record_zeros(here, sizes, has_zero_stretch)

    def _record_zeros(self, here: slice, sizes: Any, has_zero_stretch: Any) -> None:
        """Record which of the rows in `here` have vectors that are entirely or partly zero.

        `sizes` holds the rows' raw bits without the sign. `has_zero_stretch` marks the vectors that
        have an aligned group of 8 or 16 zeros.
        """
        hidden, kept = sizes.shape[2], np.count_nonzero(sizes, axis=2)
        self._zero_vectors[here] = (kept == 0).sum(axis=1)
        self._first_zero[here] = kept[:, 0] == 0
        if hidden < _MIN_HIDDEN_SIZE:
            return
        partly = (kept > 0) & (has_zero_stretch | (kept <= (1 - _SHARE_OF_ZEROS) * hidden))
        if self._type.width == 1:
            clear = (as_floats(sizes, self._sample.dtype) >= _CLEAR_OF_UNDERFLOW).sum(axis=2)
            partly &= 2 * clear > kept
        self._partly_zero[here] = partly.any(axis=1)

    def _as_values(self, bits: Any) -> Any:
        """Convert raw magnitude bits, [tokens, layers], to floats, and apply any fp8 scales."""
        with np.errstate(all="ignore"):
            values = as_floats(bits, self._sample.dtype).astype(float)
            return values if self._scales is None else values * self._scales[:, 0]

    def _first_column_may_be_zero(self) -> bool:
        """Return True if the zero vectors in the first saved layer could be legitimate embeddings.

        That is so if they are exactly the rows of one token id, because a padding token's embedding
        may be zero. It is also so in an fp8 file if all of that layer's stored magnitudes are under
        1, because such small embeddings may underflow to zero.
        """
        if self._type.width == 1 and as_floats(self._peaks[:1], self._sample.dtype)[0] < 1:
            return True
        if (tokens := self._tokens) is None:
            return False
        return bool(np.array_equal(tokens == tokens[self._first_zero.argmax()], self._first_zero))

    def _zero_rows_and_columns(self) -> tuple[Any, Any]:
        """Return a mask of the rows to report as zero, and a mask of the all-zero saved layers.

        A row that is zero in every layer is always marked. A row that is zero in only some layers
        is marked unless there is another explanation: those layers are zero throughout the file,
        the zero vector may be a legitimate embedding, or a large fp8 scale rounded it to zero.
        """
        columns, zero_columns = len(self._peaks), self._peaks == 0
        counts, zero = self._zero_vectors.astype(int), self._zero_vectors == columns
        if columns > 1 and self._first_zero.any() and self._first_column_may_be_zero():
            counts, zero_columns[0] = counts - self._first_zero, False
        if self._scales is not None:
            counts[has_outlying_scale(self._scales)] = 0
        return zero | (counts > zero_columns.sum()), zero_columns

    def _report_rows(self, scanned: Scanned, kind: str, rows: Any, certain: Any = True) -> None:
        """Add a finding of this `kind` for the rows in the mask `rows`, if there are any.

        `certain` marks the rows whose values prove damage, and True means that all of `rows` do.
        The finding is certain if at least one such row cannot be padding, and otherwise in doubt.
        """
        if rows.any():
            is_in_real_rows = (rows & ~self._padding.possible).any()
            is_certain = bool((rows & certain & ~self._padding.possible).any())
            detail = "" if is_in_real_rows else "these rows may be padding"
            scanned.report(kind, detail, RowRanges.from_mask(rows), is_certain)

    def _report_columns(self, scanned: Scanned, zero_columns: Any) -> None:
        for column in np.flatnonzero(zero_columns).tolist():
            scanned.report("zero-layer", f"column {column}")
        for one, *others in self._copies:
            for other in others if self._peaks[one] else ():
                scanned.report("duplicate-columns", f"columns {one} and {other}")

    def _note_zeroed_end(self, scanned: Scanned, zero: Any) -> None:
        """Set `scanned.zeroed_end` to (token id, row count) if the zero rows could be padding.

        They could if the mask `zero` covers exactly the file's first or last run of equal token
        ids, even a run of one. The audit later compares this with how other files are padded.
        """
        for run in end_runs(self._tokens) if self._tokens is not None else ():
            if zero[run].all() and zero.sum() == run.stop - run.start:
                scanned.zeroed_end = int(self._tokens[run.start]), int(zero.sum())

    def report(self, scanned: Scanned) -> Any:
        """Add the findings to `scanned`, and return a mask of the rows known to be damaged.

        The caller leaves those rows out when it compares this file with other files.
        """
        zero, zero_columns = self._zero_rows_and_columns()
        is_real = ~self._padding.declared
        if zero[self._padding.without_loss].all():
            is_real &= ~self._padding.without_loss
        is_finite = ~(self._nan | self._inf)
        if self._scales is not None:
            has_scale = (np.isfinite(self._scales) & (self._scales > 0)).ravel()
            self._report_rows(scanned, "bad-scale", ~has_scale & is_real)
            is_finite &= has_scale
        is_impossibly_large = self._as_values(self._row_peaks[:, None])[:, 0] >= _HUGE
        large, small = large_and_small_rows(self._as_values(self._medians))
        huge = (is_impossibly_large | large.suspicious) & is_finite & is_real
        # NaN is reported even in padding, though in doubt, because a NaN loss that is multiplied by
        # a mask of 0 is still NaN.
        self._report_rows(scanned, "nan", self._nan)
        self._report_rows(scanned, "inf", self._inf)
        self._report_rows(scanned, "huge", huge, is_impossibly_large | large.impossible)
        # The zeros in a partly zero row lower its median, even if its other values are normal.
        tiny = small.suspicious & is_finite & is_real & ~self._partly_zero
        self._report_rows(scanned, "tiny", tiny, small.impossible)
        self._report_rows(scanned, "constant", self._constant & is_finite & is_real & ~huge)
        self._report_rows(scanned, "zero-rows", zero & is_real)
        self._report_rows(scanned, "partly-zero", self._partly_zero & is_real)
        self._note_zeroed_end(scanned, zero)
        if not (zero | self._nan).all():
            self._report_columns(scanned, zero_columns)
        return ~is_finite | zero | self._constant | self._partly_zero | zero_columns.any()
