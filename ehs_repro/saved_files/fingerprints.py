"""Computes row fingerprints: a few bytes per token, by which states are compared across files.

A fingerprint holds a hash and a sample of the sign bits of each saved vector. The hash finds exact
copies of the vector. The sign bits find nearly equal vectors, because rounding flips few of them.
"""

import functools
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from ..formats.row_ranges import RowRanges
from .layouts.sample import FLOATS, Sample
from .padding import Padding
from .values import has_outlying_scale

SIGN_BITS = 128
# A vector is hashed only if its sampled values change at least this many times. Vectors with few
# distinct values can be equal by chance.
_MIN_VALUE_CHANGES = 15
_MIN_SIGNS_TO_HASH = 64
# If a file does not say how wide a layer is, each row is cut into this many windows. With up to six
# layers, every layer then contains at least one whole window.
_WINDOWS = 12
# This many repeats of one token may be an image's placeholders. The token ids are the same for any
# image, so they do not determine the rows from there on.
_PLACEHOLDER_RUN = 4
_NEARLY_ALL = 0.9


@functools.cache
def _weights(count: int) -> Any:
    """Return `count` fixed pseudo-random multipliers for hashing."""
    halves = np.random.default_rng(0).integers(0, 2**63, count, np.uint64)
    return halves * np.uint64(2) + np.uint64(1)  # Multiplying by an odd number loses no bits.


def _fingerprint_dtype(columns: int) -> Any:
    """Return the NumPy record dtype of one token's fingerprint.

    The record holds the token id, hashes of the tokens before it, and a hash and sign bits for each
    of the `columns` layers that the file saves.
    """
    return np.dtype(
        [
            ("token", "<u4"),
            ("before", "<u4"),  # A hash of the tokens before this row.
            # A hash of the tokens up to and including this row's, or 0 if the row should not be
            # compared with other rows that have the same prefix.
            ("prefix", "<u8"),
            # A hash of each vector, or 0 if an equal vector elsewhere would prove nothing.
            ("bytes", "<u8", (columns,)),
            ("signs", "<u8", (columns, SIGN_BITS // 64)),  # A sample of each vector's sign bits.
        ]
    )


def from_bytes(fingerprints: bytes, rows: int) -> Any:
    """Decode a file's stored hashes and sign bits into a structured array of `rows` records."""
    per_column = _fingerprint_dtype(2).itemsize - _fingerprint_dtype(1).itemsize
    columns = (
        1 + (len(fingerprints) // rows - _fingerprint_dtype(1).itemsize) // per_column
        if fingerprints
        else 1
    )
    return np.frombuffer(fingerprints, _fingerprint_dtype(columns))


def prefix_hashes(tokens: Any) -> Any:
    """Return, for each position, a 64-bit hash of the tokens up to and including that position."""
    mixed = np.asarray(tokens).astype(np.uint64) + (
        np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32)
    )
    for weight in _weights(3):
        mixed = (mixed ^ mixed >> np.uint64(31)) * weight
    return np.cumsum(mixed ^ mixed >> np.uint64(29), dtype=np.uint64)


def digest_of(tokens: Any) -> int:
    """Return a hash of the whole list of tokens."""
    return int(prefix_hashes(tokens)[-1]) if len(tokens) else 0


def _is_an_embedding(tokens: Any, hashes: Any) -> bool:
    """Return True if one saved layer's vectors depend only on the token, as embeddings do.

    `hashes` holds the hash of the vector saved for each of `tokens`. Two different tokens may
    legitimately have the same embedding, so equal vectors in such a layer do not show damage.
    """
    order = np.argsort(tokens)
    repeats = np.diff(tokens[order]) == 0
    if not repeats.any() or (np.diff(hashes[order])[repeats] == 0).mean() < _NEARLY_ALL:
        return False
    # A stuck buffer also gives each token one vector, but it has few distinct vectors.
    return bool(len(np.unique(hashes)) > np.count_nonzero(~repeats) / 2 + 1)


def _repeats(fingerprints: Any, hashes: Any) -> tuple[Any, Any]:
    """Find rows of one saved layer that hold an identical vector for different token ids.

    `hashes` holds that layer's vector hash for each row, and `fingerprints` gives each row's token
    id. Rows with the same hash form a group, which is suspect if its token ids are not all the
    same. Return two arrays of equal length: every row of a suspect group except the group's first,
    and for each of those rows, the first row of its group.
    """
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    earlier = first[inverse]
    is_contradicted = np.zeros(len(hashes), bool)
    is_contradicted[
        earlier[(hashes != 0) & (fingerprints["token"] != fingerprints["token"][earlier])]
    ] = True
    rows = np.flatnonzero(is_contradicted[earlier] & (earlier != np.arange(len(hashes))))
    return rows, earlier[rows]


class Fingerprinter:
    """Computes a hash and a sample of the sign bits of each hidden-state vector in one file.

    `audit` compares these across files, to find equal or nearly equal vectors. Call `add_rows` for
    each batch of rows, and then `finish`.
    """

    def __init__(self, sample: Sample, tokens: Any) -> None:
        _, columns, hidden = sample.shape
        self._sample, self._has_bad_id = sample, tokens < 0
        self._columns = (
            max(min(_WINDOWS, hidden // 32), 1) if sample.has_unknown_layer_width else columns
        )
        # In fp8, all columns of a row share one scale, so a vector's bytes depend on the rest of
        # its row. Its signs do not, so they are hashed instead.
        self._by_signs = FLOATS[sample.dtype].width == 1 and hidden >= _MIN_SIGNS_TO_HASH
        self._fingerprints = fingerprints = np.zeros(len(tokens), _fingerprint_dtype(self._columns))
        fingerprints["token"], fingerprints["prefix"] = tokens, prefix_hashes(tokens)
        fingerprints["before"][1:] = fingerprints["prefix"][:-1]
        repeats = np.convolve(np.diff(tokens, append=-1) == 0, np.ones(_PLACEHOLDER_RUN - 1))
        if (runs := np.flatnonzero(repeats == _PLACEHOLDER_RUN - 1)).size:
            fingerprints["prefix"][runs[0] - _PLACEHOLDER_RUN + 2 :] = 0

    def _vectors(self, bits: Any) -> Any:
        """Return the vectors to hash, given rows of raw bits: normally one for each saved layer.

        Some files concatenate their layers without recording where one ends. Each row of such a
        file is cut into up to 12 equal parts, and the first 128 values of each part serve as a
        vector.
        """
        if not self._sample.has_unknown_layer_width:
            return bits
        width = bits.shape[2] // self._columns
        windows = bits[:, 0, : width * self._columns].reshape(len(bits), self._columns, width)
        return windows[:, :, :SIGN_BITS]

    def add_rows(self, first: int, bits: Any) -> None:
        """Compute the hashes and sign bits of the rows from row `first` on, given as raw bits."""
        own, vectors = self._fingerprints[first : first + len(bits)], self._vectors(bits)
        sign = 1 << 8 * bits.itemsize - 1
        sampled = vectors[:, :, :: max(vectors.shape[2] // SIGN_BITS, 1)][:, :, :SIGN_BITS].copy()
        signs = np.packbits(sampled >= sign, axis=2)
        own["signs"] = signs.take(range(SIGN_BITS // 8), axis=2, mode="wrap").view("<u8")
        hashed = sampled
        if self._by_signs:
            hashed, sampled = np.packbits(vectors >= sign, axis=2), sampled >= sign
        is_varied = (sampled[:, :, 1:] != sampled[:, :, :-1]).sum(axis=2) >= _MIN_VALUE_CHANGES
        own["bytes"] = hashed.astype(np.uint64) @ _weights(hashed.shape[2]) * is_varied

    def finish(self, scanned: Scanned, is_unusable: Any, padding: Padding) -> bytes:
        """Return the file's fingerprints (the hashes and sign bits of its rows), packed as bytes.

        `is_unusable` is a mask of the damaged rows. Hashes that could cause false findings, such as
        those of damaged rows, padding and embeddings, are set to 0, which excludes them from
        comparisons. If the file holds an identical vector for different tokens, a finding is added
        to `scanned`. The result is empty if no row is usable.
        """
        fingerprints = self._fingerprints
        if (is_unusable := is_unusable | self._has_bad_id | padding.declared).all():
            return b""
        for hashes in fingerprints["bytes"].T:
            if _is_an_embedding(fingerprints["token"], hashes):
                hashes[:] = 0
        # In fp8, rows with a massive activation lose their other values and all look similar.
        if (scales := self._sample.scales()) is not None:
            fingerprints["bytes"][has_outlying_scale(scales)] = 0
        fingerprints["bytes"][is_unusable] = fingerprints["prefix"][is_unusable] = 0
        fingerprints["bytes"][padding.possible] = 0
        self._report_repeated_vectors(scanned)
        return bytes(fingerprints.tobytes())

    def _report_repeated_vectors(self, scanned: Scanned) -> None:
        """Add a finding to `scanned` if the file holds an identical vector for different token ids.

        The hashes of all copies but the first are then set to 0. Otherwise a file that repeats one
        stale vector in many rows would produce a huge number of matches when files are compared.
        """
        is_involved, detail = np.zeros(len(self._fingerprints), bool), ""
        for hashes in self._fingerprints["bytes"].T:
            if not np.diff(np.sort(hashes[hashes != 0])).all():
                rows, earlier = _repeats(self._fingerprints, hashes)
                hashes[rows], is_involved[rows], is_involved[earlier] = 0, True, True
                if rows.size and not detail:
                    detail = f"row {earlier[0]} has the same values as row {rows[0]}"
        if detail:
            scanned.report("foreign-rows", detail, RowRanges.from_mask(is_involved))
