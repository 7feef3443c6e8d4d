"""Scans one file, a piece at a time, so that memory does not grow with its size."""

import fcntl
import os
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.audit_results import Scanned
from ..formats.row_ranges import RowRanges
from . import fingerprints, layouts
from .layouts.archive import verify_checksums
from .layouts.sample import CannotTellError, DamagedError, NotStatesError, OnlyTokensError, Sample
from .padding import Padding, find_padding
from .values import ValueCheck

NO_STATES = "no hidden states in it"
ARRIVING = "it is still being written or moved in"
ZEROED_IDS = "they are all 0"
_IDS_IN_A_DISK_BLOCK = 512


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
        scanned.report(error.kind, str(error), certain=error.certain)
    except DamagedError as error:
        scanned.report(error.kind, str(error), certain=error.certain)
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
            # Its target may be healthy, on a volume that is not mounted.
            scanned.report("unreadable", "it is a link to nothing", certain=False)
        else:
            scanned.unjudged = f"it cannot be read: {error.strerror or error}"
    if scanned.shows == "nothing" and scanned.findings and layouts.names_states(path):
        scanned.shows = "states"
    if scanned.findings and is_being_written(path):  # A writer may have started since.
        return Scanned(path, being_written=True)
    if scanned.findings and Path(path).is_file() and _is_open_for_writing(path):
        return Scanned(path, unjudged=ARRIVING)
    return scanned


def _check_token_list(scanned: Scanned, sample: Sample, tokens: Any) -> None:
    """Check that there is a list of integer token ids, with one for each row."""
    rows, stored = sample.shape[0], sample.parts.token_ids
    count = stored.shape[0] if stored and len(stored.shape) == 1 else rows
    if stored is None:
        key = "token_ids" if scanned.layout == "safetensors" else "input_ids"
        is_certain = not sample.parts.has_unknown_tensors
        scanned.report("missing-key", f"it has no {key}", certain=is_certain)
    elif len(stored.shape) != 1:
        scanned.report("bad-shape", f"token_ids is {[*stored.shape]}, not a list", certain=False)
    elif tokens is None:
        scanned.report("bad-token-ids", f"they are {stored.dtype:.40}", certain=False)
    if rows != count or not rows:
        unmatched = RowRanges.from_bounds(sorted((rows, count)) if rows != count else [])
        # The tokens may be on another axis, or the one row may be the last token's.
        may_be_a_layout = rows == 1 or (rows > 0 and count in sample.shape[1:])
        detail = f"{rows} rows for {count} tokens"
        detail += "; it may have another layout" if may_be_a_layout else ""
        scanned.report("row-count", detail, unmatched, certain=not may_be_a_layout)


def _check_token_values(scanned: Scanned, tokens: Any, padding: Padding) -> None:
    fits = len(tokens) == len(padding.declared)
    is_real = ~padding.declared if fits else True
    if (negative := (tokens < 0) & is_real).any():
        is_certain = not (fits and padding.possible[negative].all())
        rows = RowRanges.from_mask(negative)
        scanned.report("bad-token-ids", "they are negative", rows, is_certain)
    # A hole in the file reads as zeros. So do unmasked padding and a prompt of embeddings.
    shortest = max(min(len(tokens), _IDS_IN_A_DISK_BLOCK), 2)
    runs = RowRanges.from_mask((tokens == 0) & is_real).bounds
    if holes := [(start, end) for start, end in runs if end - start >= shortest]:
        scanned.report("bad-token-ids", ZEROED_IDS, RowRanges.from_bounds(holes), False)


def _check_mask(scanned: Scanned, sample: Sample) -> None:
    if (mask := sample.loss_mask()) is None:
        return
    if len(mask) != scanned.tokens:
        may_be_shifted = len(mask) == scanned.tokens - 1
        detail = f"it has {len(mask)} weights for {scanned.tokens} tokens"
        scanned.report("bad-mask", detail, certain=not may_be_shifted)
    elif (odd := ~np.isfinite(mask) | (mask < 0)).any():
        may_mean_ignore = np.isfinite(mask).all()  # As -100 does in a list of labels.
        detail = "its weights are negative or not finite"
        scanned.report("bad-mask", detail, RowRanges.from_mask(odd), not may_mean_ignore)


def _check_values(scanned: Scanned, sample: Sample, tokens: Any, padding: Padding) -> None:
    # Where rows and tokens differ in number, nobody knows which belong together.
    tokens = tokens if tokens is not None and len(tokens) == sample.shape[0] else None
    marker = None if tokens is None else fingerprints.Marker(sample, tokens)
    check = ValueCheck(sample, tokens, padding)
    for first, bits in sample.pieces():
        if marker:
            marker.take(first, bits)
        check.take(first, bits)
    is_unusable = check.report(scanned)
    scanned.marks = marker.finish(scanned, is_unusable, padding) if marker else b""


def _check(scanned: Scanned, sample: Sample, quick: bool) -> None:
    scanned.layout, scanned.dtype = sample.parts.layout, sample.dtype
    scanned.shows = "states" if sample.parts.token_ids else "nothing"
    rows, *scanned.row_shape = sample.shape
    padding = find_padding(sample, tokens := sample.token_ids())
    _check_token_list(scanned, sample, tokens)
    if rows and not quick:
        _check_values(scanned, sample, tokens, padding)
    if tokens is not None:
        scanned.tokens, scanned.tokens_digest = len(tokens), fingerprints.digest_of(tokens)
        if not any(f.kind == "zero-rows" and len(f.rows) == rows for f in scanned.findings):
            _check_token_values(scanned, tokens, padding)
        _check_mask(scanned, sample)
    if scanned.layout != "safetensors" and not quick:
        verify_checksums(sample.file)
