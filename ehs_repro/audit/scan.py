"""Scans one file, a piece at a time, so that memory does not grow with its size."""

import fcntl
import os
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from . import layouts, marks
from .layouts.sample import CannotTellError, DamagedError, NotStatesError, OnlyTokensError, Sample
from .values import ValueCheck

NO_STATES = "no hidden states in it"
ARRIVING = "it is still being written or moved in"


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


def _is_open_for_writing(path: str) -> bool:
    """Linux grants a read lease only on a file that nobody writes. It is given back at once."""
    if sys.platform != "linux":
        return False
    try:
        with Path(path).open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # One that is ignored.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def scan_file(path: str, quick: bool) -> Scanned:
    if is_being_written(path):
        return Scanned(path, being_written=True)
    scanned = Scanned(path)
    try:
        with layouts.opened(path) as sample:
            _check(scanned, sample, quick)
    except OnlyTokensError as error:
        scanned.shows = "tokens"
        scanned.report(error.kind, str(error))
    except DamagedError as error:
        scanned.report(error.kind, str(error))
    except (ValueError, RecursionError) as error:
        scanned.report("unreadable", str(error))
    except NotStatesError:
        scanned.skipped = NO_STATES
    except CannotTellError as error:
        scanned.unjudged = str(error)
    except OSError as error:
        if (
            Path(path).is_symlink()
            and not isinstance(error, PermissionError)
            and not os.path.exists(path)
        ):
            scanned.report("unreadable", "it is a link to nothing")
        else:
            scanned.unjudged = f"it cannot be read: {error.strerror or error}"
    if scanned.shows == "nothing" and scanned.findings and layouts.names_states(path):
        scanned.shows = "states"
    if scanned.findings and is_being_written(path):  # A writer may have started since.
        return Scanned(path, being_written=True)
    if scanned.findings and Path(path).is_file() and _is_open_for_writing(path):
        return Scanned(path, unjudged=ARRIVING)
    return scanned


def _check_tokens(scanned: Scanned, sample: Sample) -> Any:
    rows, stored, tokens = sample.shape[0], sample.parts.token_ids, sample.token_ids()
    count = stored.shape[0] if stored and len(stored.shape) == 1 else rows
    if stored is None:
        scanned.report(
            "missing-key",
            "it has no token_ids" if scanned.layout == "safetensors" else "it has no input_ids",
        )
    elif len(stored.shape) != 1:
        scanned.report("bad-shape", f"token_ids is {[*stored.shape]}, not a list")
    elif tokens is None:
        scanned.report("bad-token-ids", f"they are {stored.dtype:.40}")
    else:
        scanned.tokens, scanned.tokens_digest = len(tokens), marks.digest_of(tokens)
        if (negative := np.flatnonzero(tokens < 0)).size:
            scanned.report("bad-token-ids", "they are negative", negative.tolist())
    if rows != count or not rows:
        unmatched = list(range(min(rows, count), max(rows, count)))
        scanned.report("row-count", f"{rows} rows for {count} tokens", unmatched)
    return tokens


def _check_mask(scanned: Scanned, sample: Sample) -> None:
    if (mask := sample.loss_mask()) is None:
        return
    if len(mask) != scanned.tokens:
        scanned.report("bad-mask", f"it has {len(mask)} weights for {scanned.tokens} tokens")
    elif (odd := np.flatnonzero(~np.isfinite(mask) | (mask < 0))).size:
        scanned.report("bad-mask", "its weights are negative or not finite", odd.tolist())


def _check(scanned: Scanned, sample: Sample, quick: bool) -> None:
    scanned.layout, scanned.dtype = sample.parts.layout, sample.dtype
    scanned.shows = "states" if sample.parts.token_ids else "nothing"
    rows, *scanned.row_shape = sample.shape
    if (tokens := _check_tokens(scanned, sample)) is not None:
        _check_mask(scanned, sample)
    if quick or not rows:
        return
    # Where rows and tokens differ in number, nobody knows which belong together.
    marker = marks.Marker(sample, tokens) if tokens is not None and len(tokens) == rows else None
    check = ValueCheck(sample)
    for first, bits in sample.pieces():
        if marker:
            marker.take(first, bits)
        check.take(first, bits)
    check.report(scanned, tokens)
    scanned.marks = marker.finished(scanned.findings) if marker else b""
