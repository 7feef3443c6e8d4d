"""What one file's values show by themselves, a piece at a time."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from .layouts.sample import FLOATS, Sample, as_floats

_SHARE_OF_ZEROS = 0.45
_LEAST_HIDDEN = 16  # In fewer elements, zeros may be chance.
# fp8 rounds to zero what is under 0.001 of its scale. Values of this size are safely above that.
_CLEAR_OF_UNDERFLOW = 0.1
_OUTLYING_SCALE = 4


class ValueCheck:
    def __init__(self, sample: Sample) -> None:
        self._sample, self._type = sample, FLOATS[sample.dtype]
        rows, columns, _ = sample.shape
        self._nan, self._inf, self._partly_zero, self._first_zero = np.zeros((4, rows), bool)
        self._zero_vectors = np.zeros(rows, np.uint16)
        self._peaks = np.zeros(columns, f"<u{self._type.width}")
        self._copies = [list(range(columns))] if columns > 1 else []
        """Groups of columns that have been equal so far."""

    def _split_copies(self, bits: Any) -> None:
        groups = defaultdict(list)
        for number, group in enumerate(self._copies):
            for column in group:
                groups[number, hashlib.sha1(bits[:, column].tobytes()).digest()].append(column)
        self._copies = [group for group in groups.values() if group[1:]]

    def take(self, first: int, bits: Any) -> None:
        """It clears the signs of `bits`."""
        self._split_copies(bits)
        sizes = np.bitwise_and(bits, (1 << 8 * self._type.width - 1) - 1, out=bits)
        peaks, hidden, here = sizes.max(axis=2), bits.shape[2], slice(first, first + len(bits))
        self._peaks = np.maximum(self._peaks, peaks.max(axis=0))
        if peaks.max() >= (self._type.infinity or self._type.least_nan):
            self._nan[here] = (peaks >= self._type.least_nan).any(axis=1)
            self._inf[here] = (sizes == self._type.infinity).any(axis=(1, 2))
        if sizes.size - np.count_nonzero(sizes) < _SHARE_OF_ZEROS * hidden:
            return
        self._zero_vectors[here] = (peaks == 0).sum(axis=1)
        self._first_zero[here] = peaks[:, 0] == 0
        if hidden >= _LEAST_HIDDEN:
            kept = np.count_nonzero(sizes, axis=2)
            partly = (kept > 0) & (kept <= (1 - _SHARE_OF_ZEROS) * hidden)
            if self._type.width == 1:
                clear = (as_floats(sizes, self._sample.dtype) >= _CLEAR_OF_UNDERFLOW).sum(axis=2)
                partly &= 2 * clear > kept
            self._partly_zero[here] = partly.any(axis=1)

    def _first_column_may_be_zero(self, tokens: Any) -> bool:
        """As an embedding may be: for the one token that pads, or by fp8's underflow."""
        if self._type.width == 1 and as_floats(self._peaks[:1], self._sample.dtype)[0] < 1:
            return True
        if tokens is None or len(tokens) != len(self._first_zero):
            return False
        return bool(np.array_equal(tokens == tokens[self._first_zero.argmax()], self._first_zero))

    def report(self, scanned: Scanned, tokens: Any) -> None:
        columns, zero_columns = len(self._peaks), self._peaks == 0
        counts, zero = self._zero_vectors.astype(int), self._zero_vectors == len(self._peaks)
        if columns > 1 and self._first_zero.any() and self._first_column_may_be_zero(tokens):
            counts, zero_columns[0] = counts - self._first_zero, False
        if (scales := self._sample.scales()) is not None:
            scales = scales.ravel()
            sound = np.isfinite(scales) & (scales > 0)
            if not sound.all():
                scanned.report("bad-scale", rows=np.flatnonzero(~sound).tolist())
            if sound.any():  # A massive activation leaves the row's other layers no bits.
                counts[scales > _OUTLYING_SCALE * np.median(scales[sound])] = 0
        zero |= counts > zero_columns.sum()
        masks = {
            "nan": self._nan,
            "inf": self._inf,
            "zero-rows": zero,
            "partly-zero": self._partly_zero,
        }
        for kind, mask in masks.items():
            if mask.any():
                scanned.report(kind, rows=np.flatnonzero(mask).tolist())
        if (zero | self._nan).all():
            return
        for column in np.flatnonzero(zero_columns).tolist():
            scanned.report("zero-layer", f"column {column}")
        for one, *others in self._copies:
            for other in others if self._peaks[one] else ():
                scanned.report("duplicate-columns", f"columns {one} and {other}")
