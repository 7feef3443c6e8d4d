"""A few bytes for each row, by which rows are compared across a corpus."""

import functools
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from ..formats.row_ranges import RowRanges
from .layouts.sample import FLOATS, Sample
from .padding import Padding
from .values import has_outlying_scale

SIGN_BITS = 128
_LEAST_CHANGES = 15  # A vector of few distinct values could be anybody's.
_LEAST_SIGNS_TO_HASH = 64
_WINDOWS = 12  # Of layers whose width is not known. Each of up to six holds one whole.
_PLACEHOLDER_RUN = 4  # An image is a run of one token, whatever it shows.
_NEARLY_ALL = 0.9


@functools.cache
def _weights(count: int) -> Any:
    halves = np.random.default_rng(0).integers(0, 2**63, count, np.uint64)
    return halves * np.uint64(2) + np.uint64(1)  # Odd, so that no bit is lost.


def _mark(columns: int) -> Any:
    return np.dtype(
        [
            ("token", "<u4"),
            ("before", "<u4"),  # A hash of the tokens before the row.
            ("prefix", "<u8"),  # And with its own. 0 where tokens do not decide the row.
            ("bytes", "<u8", (columns,)),  # A hash of each vector, or 0 where that says nothing.
            ("signs", "<u8", (columns, SIGN_BITS // 64)),  # Rounding flips few of them.
        ]
    )


def parsed(marks: bytes, rows: int) -> Any:
    """The marks of a file of that many rows."""
    per_column = _mark(2).itemsize - _mark(1).itemsize
    columns = 1 + (len(marks) // rows - _mark(1).itemsize) // per_column if marks else 1
    return np.frombuffer(marks, _mark(columns))


def prefix_hashes(tokens: Any) -> Any:
    mixed = np.asarray(tokens).astype(np.uint64) + (
        np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32)
    )
    for weight in _weights(3):
        mixed = (mixed ^ mixed >> np.uint64(31)) * weight
    return np.cumsum(mixed ^ mixed >> np.uint64(29), dtype=np.uint64)


def digest_of(tokens: Any) -> int:
    return int(prefix_hashes(tokens)[-1]) if len(tokens) else 0


def _is_an_embedding(tokens: Any, hashes: Any) -> bool:
    """Whether a column has one vector for each token. Two tokens may then share theirs."""
    order = np.argsort(tokens)
    repeats = np.diff(tokens[order]) == 0
    if not repeats.any() or (np.diff(hashes[order])[repeats] == 0).mean() < _NEARLY_ALL:
        return False
    return bool(len(np.unique(hashes)) > np.count_nonzero(~repeats) / 2 + 1)  # Or it is stuck.


def _repeats(marks: Any, hashes: Any) -> tuple[Any, Any]:
    """Return the rows whose vector an earlier row has under another token, and those earlier rows.

    Every later copy of such a vector is among the rows, whatever its token.
    """
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    earlier = first[inverse]
    is_contradicted = np.zeros(len(hashes), bool)
    is_contradicted[earlier[(hashes != 0) & (marks["token"] != marks["token"][earlier])]] = True
    rows = np.flatnonzero(is_contradicted[earlier] & (earlier != np.arange(len(hashes))))
    return rows, earlier[rows]


class Marker:
    def __init__(self, sample: Sample, tokens: Any) -> None:
        _, columns, hidden = sample.shape
        self._sample, self._has_bad_id = sample, tokens < 0
        self._columns = max(min(_WINDOWS, hidden // 32), 1) if sample.is_unsplit else columns
        # An fp8 vector's bytes depend on the rest of its row, through their one scale.
        self._by_signs = FLOATS[sample.dtype].width == 1 and hidden >= _LEAST_SIGNS_TO_HASH
        self._marks = marks = np.zeros(len(tokens), _mark(self._columns))
        marks["token"], marks["prefix"] = tokens, prefix_hashes(tokens)
        marks["before"][1:] = marks["prefix"][:-1]
        repeats = np.convolve(np.diff(tokens, append=-1) == 0, np.ones(_PLACEHOLDER_RUN - 1))
        if (runs := np.flatnonzero(repeats == _PLACEHOLDER_RUN - 1)).size:
            marks["prefix"][runs[0] - _PLACEHOLDER_RUN + 2 :] = 0

    def _vectors(self, bits: Any) -> Any:
        if not self._sample.is_unsplit:
            return bits
        width = bits.shape[2] // self._columns
        windows = bits[:, 0, : width * self._columns].reshape(len(bits), self._columns, width)
        return windows[:, :, :SIGN_BITS]

    def take(self, first: int, bits: Any) -> None:
        own, vectors = self._marks[first : first + len(bits)], self._vectors(bits)
        sign = 1 << 8 * bits.itemsize - 1
        spread = vectors[:, :, :: max(vectors.shape[2] // SIGN_BITS, 1)][:, :, :SIGN_BITS].copy()
        signs = np.packbits(spread >= sign, axis=2)
        own["signs"] = signs.take(range(SIGN_BITS // 8), axis=2, mode="wrap").view("<u8")
        hashed = spread
        if self._by_signs:
            hashed, spread = np.packbits(vectors >= sign, axis=2), spread >= sign
        is_varied = (spread[:, :, 1:] != spread[:, :, :-1]).sum(axis=2) >= _LEAST_CHANGES
        own["bytes"] = hashed.astype(np.uint64) @ _weights(hashed.shape[2]) * is_varied

    def finish(self, scanned: Scanned, is_unusable: Any, padding: Padding) -> bytes:
        """Return the fingerprints, with those of the rows that could only mislead set to 0."""
        marks = self._marks
        if (is_unusable := is_unusable | self._has_bad_id | padding.declared).all():
            return b""
        for hashes in marks["bytes"].T:
            if _is_an_embedding(marks["token"], hashes):
                hashes[:] = 0
        if (scales := self._sample.scales()) is not None:  # Such rows are all much alike.
            marks["bytes"][has_outlying_scale(scales)] = 0
        marks["bytes"][is_unusable] = marks["prefix"][is_unusable] = 0
        marks["bytes"][padding.possible] = 0
        self._report_repeated_vectors(scanned)
        return bytes(marks.tobytes())

    def _report_repeated_vectors(self, scanned: Scanned) -> None:
        """Keep one copy of each, so that a stuck buffer does not fill the corpus-wide join."""
        is_involved, detail = np.zeros(len(self._marks), bool), ""
        for hashes in self._marks["bytes"].T:
            if len(distinct := np.sort(hashes[hashes != 0])) and not np.diff(distinct).all():
                rows, earlier = _repeats(self._marks, hashes)
                hashes[rows], is_involved[rows], is_involved[earlier] = 0, True, True
                if rows.size and not detail:
                    detail = f"row {earlier[0]} has the same values as row {rows[0]}"
        if detail:
            scanned.report("foreign-rows", detail, RowRanges.from_mask(is_involved))
