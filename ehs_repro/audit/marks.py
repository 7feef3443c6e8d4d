"""A few bytes for each row, by which rows are compared across a corpus."""

from typing import Any

import numpy as np

SIGN_BITS = 128
MARK = np.dtype(
    [
        ("bytes", "<u8"),  # A hash of the last column's, or 0 where those say nothing.
        ("before", "<u8"),  # A hash of the tokens before the row.
        ("prefix", "<u8"),  # And with its own. 0 where tokens do not decide the row.
        ("token", "<u4"),
        ("signs", "u1", SIGN_BITS // 8),  # Of the middle column. Rounding flips few of them.
    ]
)
_HASHED_VALUES = 128
_PLACEHOLDER_RUN = 4  # An image is a run of one token, whatever it shows.
_HALVES = np.random.default_rng(0).integers(0, 2**63, _HASHED_VALUES, np.uint64)
_WEIGHTS = _HALVES * np.uint64(2) + np.uint64(1)  # Odd, so that no bit is lost.


def prefix_hashes(tokens: Any) -> Any:
    mixed = np.asarray(tokens).astype(np.uint64) + (
        np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32)
    )
    for weight in _WEIGHTS[:3]:
        mixed = (mixed ^ mixed >> np.uint64(31)) * weight
    return np.cumsum(mixed ^ mixed >> np.uint64(29), dtype=np.uint64)


def digest_of(tokens: Any) -> int:
    return int(prefix_hashes(tokens)[-1]) if len(tokens) else 0


def new_marks(tokens: Any) -> Any:
    marks = np.zeros(len(tokens), MARK)
    marks["token"], marks["prefix"] = tokens, prefix_hashes(tokens)
    marks["before"][1:] = marks["prefix"][:-1]
    repeats = np.convolve(np.diff(tokens, append=-1) == 0, np.ones(_PLACEHOLDER_RUN - 1))
    if (runs := np.flatnonzero(repeats == _PLACEHOLDER_RUN - 1)).size:
        marks["prefix"][runs[0] - _PLACEHOLDER_RUN + 2 :] = 0
    return marks


def mark_rows(marks: Any, first: int, bits: Any) -> None:
    own = marks[first : first + len(bits)]
    bits, step = bits[: len(own)], max(bits.shape[2] // _HASHED_VALUES, 1)
    last, middle = (bits[:, at, ::step][:, :_HASHED_VALUES] for at in (-1, bits.shape[1] // 2))
    # A vector of few distinct values could be anybody's.
    is_varied = np.count_nonzero(last[:, 1:] != last[:, :-1], axis=1) >= 15
    own["bytes"] = last.astype(np.uint64) @ _WEIGHTS[: last.shape[1]] * is_varied
    signs = middle >> 8 * bits.itemsize - 1
    own["signs"] = np.packbits(signs[:, np.arange(SIGN_BITS) % signs.shape[1]].astype(bool), axis=1)
