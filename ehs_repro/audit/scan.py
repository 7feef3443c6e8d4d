"""Scans one file, a piece at a time, so that memory does not grow with its size."""

import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..audits import Scanned
from .header import Stored, TruncatedError, read_header

# Small enough that the passes after the read find it in the processor's cache.
_PIECE_BYTES = 512 << 10
MAX_ROWS = 1 << 22
MAX_ROW_BYTES = 64 << 20
MAX_COLUMNS = 512
# Floats are judged by their bits: the width, and the bits of positive infinity.
_FLOATS = {
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F32": (4, 0x7F80_0000),
    "F64": (8, 0x7FF << 52),
}


def is_being_written(path: str) -> bool:
    """The lock is tried, never held, so that no writer has to wait for a scan."""
    try:
        lock = os.open(f"{path}.lock", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(lock)
    return False


def scan_file(path: str, quick: bool) -> Scanned:
    if is_being_written(path):
        return Scanned(path, being_written=True)
    scanned = Scanned(path)
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise ValueError("it is not a regular file")
        with Path(path).open("rb", buffering=0) as file:
            states = _check_header(scanned, read_header(file))
            if states and not quick:
                _check_values(scanned, file, states)
    except TruncatedError as error:
        scanned.report("truncated", str(error))
    except (OSError, ValueError, RecursionError) as error:
        scanned.report("unreadable", getattr(error, "strerror", None) or str(error))
    # A writer may have started since the first look.
    return (
        Scanned(path, being_written=True)
        if scanned.findings and is_being_written(path)
        else scanned
    )


def _check_header(scanned: Scanned, tensors: dict[str, Stored]) -> Stored | None:
    """The hidden states, if their values can be scanned."""
    if missing := [key for key in ("hidden_states", "token_ids") if key not in tensors]:
        scanned.report("missing-key", f"it has no {' or '.join(missing)}")
    if (states := tensors.get("hidden_states")) is None:
        return None
    if len(states.shape) != 3 or states.dtype not in _FLOATS or 0 in states.shape[1:]:
        scanned.report("bad-shape", f"hidden_states is {states.dtype} {states.shape}")
        return None
    scanned.dtype, (rows, *scanned.row_shape) = states.dtype, states.shape
    ids = tensors.get("token_ids")
    tokens = ids.shape[0] if ids and len(ids.shape) == 1 else rows
    row_bytes = (states.end - states.start) // max(rows, 1)
    if max(rows, tokens) > MAX_ROWS or row_bytes > MAX_ROW_BYTES or states.shape[1] > MAX_COLUMNS:
        scanned.report("bad-shape", f"hidden_states is {states.shape}, past the limits of a scan")
        return None
    if ids and len(ids.shape) != 1:
        scanned.report("bad-shape", f"token_ids is {ids.shape}, not a list")
    elif rows != tokens or not rows:
        unmatched = list(range(min(rows, tokens), max(rows, tokens)))
        scanned.report("row-count", f"{rows} rows for {tokens} tokens", unmatched)
    return states if rows else None


def _pieces(file: BinaryIO, states: Stored, width: int) -> Iterator[tuple[int, np.ndarray]]:
    rows, *row_shape = states.shape
    per_piece = max(_PIECE_BYTES * rows // (states.end - states.start), 1)
    buffer = np.empty((min(per_piece, rows), *row_shape), f"<u{width}")
    for first in range(0, rows, per_piece):
        piece = buffer[: rows - first]
        offset = states.start + first * buffer[0].nbytes
        if os.preadv(file.fileno(), [piece.data], offset) < piece.nbytes:
            raise TruncatedError("it became shorter while it was read")
        yield first, piece


def _check_values(scanned: Scanned, file: BinaryIO, states: Stored) -> None:
    width, infinity = _FLOATS[states.dtype]
    rows, columns, _ = states.shape
    magnitude = np.array((1 << 8 * width - 1) - 1, f"<u{width}")
    nan, inf = np.zeros(rows, bool), np.zeros(rows, bool)
    zero_columns = np.ones(columns, bool)
    zero_vectors = np.zeros(rows, np.uint16)  # By row, how many of its columns are zero.
    copies = list(itertools.combinations(range(columns), 2))
    for first, piece in _pieces(file, states, width):
        copies = [(a, b) for a, b in copies if np.array_equal(piece[:, a], piece[:, b])]
        # Without its sign, a float's bits order as zero < finite < infinity < NaN.
        peaks = np.bitwise_and(piece, magnitude, out=piece).max(axis=2)
        if peaks.min() > 0 and peaks.max() < infinity:
            zero_columns[:] = False
            continue
        here = slice(first, first + len(piece))
        nan[here] = (peaks > infinity).any(axis=1)
        inf[here] = (piece == infinity).any(axis=(1, 2))
        zero_vectors[here] = (peaks == 0).sum(axis=1)
        # Some models embed their padding token as zeros, so the first column alone may be.
        zero_vectors[here] -= (peaks[:, 0] == 0) & peaks[:, 1:].all(axis=1) & (columns > 1)
        zero_columns &= ~peaks.any(axis=0)
    zero = (zero_vectors > zero_columns.sum()) | (zero_vectors == columns)
    for kind, mask in (("nan", nan), ("inf", inf), ("zero-rows", zero)):
        if mask.any():
            scanned.report(kind, rows=np.flatnonzero(mask).tolist())
    if not (zero | nan).all():
        for column in np.flatnonzero(zero_columns).tolist():
            scanned.report("zero-layer", f"column {column}")
        for a, b in [pair for pair in copies if not zero_columns[pair[0]]][:MAX_COLUMNS]:
            scanned.report("duplicate-columns", f"columns {a} and {b}")
