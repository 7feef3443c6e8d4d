"""Checks one file for damage. Its values are read a few rows at a time, to keep memory use low."""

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
from .layouts.sample import CannotJudgeError, DamagedError, NotStatesError, OnlyTokensError, Sample
from .padding import Padding, find_padding
from .values import ValueCheck

NO_STATES = "no hidden states in it"
STILL_BEING_WRITTEN = "it is still being written or moved into place"
ZEROED_IDS = "the token ids of these rows are all 0"
_IDS_IN_A_DISK_BLOCK = 512


def is_being_written(path: str) -> bool:
    """Return True if a writer holds a `flock` on the file `<path>.lock`.

    The lock is tested without blocking and released at once, so that a scan does not hold up
    writers.
    """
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
    """Return True if a process on this machine has the file open for writing.

    Linux refuses a read lease on such a file. A lease that is granted is released at once.
    """
    if sys.platform != "linux":
        return False
    try:
        with Path(path).open("rb") as file:
            # If a writer breaks the lease, the kernel sends a signal. SIGURG is ignored by default,
            # whereas the default signal, SIGIO, would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def scan_file(path: str, quick: bool) -> Scanned:
    """Run every single-file check on `path`. With `quick`, skip the values and the checksums.

    A damaged or unreadable file does not raise an exception: the result describes the problem.
    """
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
    except CannotJudgeError as error:
        scanned.unjudged = str(error)
    except OSError as error:
        if (
            Path(path).is_symlink()
            and not isinstance(error, PermissionError)
            and not os.path.exists(path)
        ):
            # The link may point to a healthy file on a volume that is not mounted.
            scanned.report("unreadable", "it is a broken symbolic link", certain=False)
        else:
            scanned.unjudged = f"it cannot be read: {error.strerror or error}"
    if scanned.shows == "nothing" and scanned.findings and layouts.starts_like_states_file(path):
        scanned.shows = "states"
    if scanned.findings and is_being_written(path):  # A writer may have started during the scan.
        return Scanned(path, being_written=True)
    if scanned.findings and Path(path).is_file() and _is_open_for_writing(path):
        return Scanned(path, unjudged=STILL_BEING_WRITTEN)
    return scanned


def _check_token_list(scanned: Scanned, sample: Sample, tokens: Any) -> None:
    """Add findings to `scanned` unless the file has a 1-D list of integer ids, one per row."""
    rows, stored = sample.shape[0], sample.parts.token_ids
    count = stored.shape[0] if stored and len(stored.shape) == 1 else rows
    if stored is None:
        key = "token_ids" if scanned.layout == "safetensors" else "input_ids"
        is_certain = not sample.parts.has_unknown_tensors
        scanned.report("missing-key", f"it has no {key}", certain=is_certain)
    elif len(stored.shape) != 1:
        scanned.report(
            "bad-shape",
            f"its token ids have the shape {[*stored.shape]}, but should have one dimension",
            certain=False,
        )
    elif tokens is None:
        scanned.report(
            "bad-token-ids",
            f"the token ids have the dtype {stored.dtype:.40}, but should be integers",
            certain=False,
        )
    if rows != count or not rows:
        unmatched = RowRanges.from_bounds(sorted((rows, count)) if rows != count else [])
        # Another tool may put the tokens on a different axis, or save only the last token's row.
        may_be_a_layout = rows == 1 or (rows > 0 and count in sample.shape[1:])
        detail = f"{rows} rows for {count} tokens"
        detail += (
            "; the file may use a layout that ehs-repro does not know" if may_be_a_layout else ""
        )
        scanned.report("row-count", detail, unmatched, certain=not may_be_a_layout)


def _check_token_values(scanned: Scanned, tokens: Any, padding: Padding) -> None:
    """Report negative token ids and long runs of id 0, except where the masks mark padding.

    A run is long if it has at least 512 ids, or is the whole of a list of two or more.
    """
    fits = len(tokens) == len(padding.declared)
    is_real = ~padding.declared if fits else True
    if (negative := (tokens < 0) & is_real).any():
        is_certain = not (fits and padding.possible[negative].all())
        rows = RowRanges.from_mask(negative)
        scanned.report(
            "bad-token-ids", "the token ids of these rows are negative", rows, is_certain
        )
    # A part of the file that was never written reads as zeros. The finding is in doubt, because
    # unmasked padding and a prompt given as embeddings also have ids of 0.
    shortest = max(min(len(tokens), _IDS_IN_A_DISK_BLOCK), 2)
    runs = RowRanges.from_mask((tokens == 0) & is_real).bounds
    if holes := [(start, end) for start, end in runs if end - start >= shortest]:
        scanned.report("bad-token-ids", ZEROED_IDS, RowRanges.from_bounds(holes), False)


def _check_loss_mask(scanned: Scanned, sample: Sample) -> None:
    """Report a loss mask that has the wrong length, or negative or non-finite weights."""
    if (mask := sample.loss_mask()) is None:
        return
    if len(mask) != scanned.tokens:
        may_be_shifted = len(mask) == scanned.tokens - 1
        detail = f"the loss mask has {len(mask)} weights for {scanned.tokens} tokens"
        scanned.report("bad-mask", detail, certain=not may_be_shifted)
    elif (odd := ~np.isfinite(mask) | (mask < 0)).any():
        # A negative weight may mean "ignore this token", as -100 does in labels.
        may_mean_ignore = np.isfinite(mask).all()
        detail = (
            "the loss mask has a negative weight, which may be deliberate"
            if may_mean_ignore
            else "the loss mask has a weight that is NaN or infinite"
        )
        scanned.report("bad-mask", detail, RowRanges.from_mask(odd), not may_mean_ignore)


def _check_values(scanned: Scanned, sample: Sample, tokens: Any, padding: Padding) -> None:
    """Check the hidden states for NaN, zeros and other bad values, and hash them, in one pass.

    The findings and the hashes, which are later compared across files, are stored in `scanned`.
    """
    # If the numbers of rows and tokens differ, rows cannot be matched to their tokens.
    tokens = tokens if tokens is not None and len(tokens) == sample.shape[0] else None
    fingerprinter = None if tokens is None else fingerprints.Fingerprinter(sample, tokens)
    check = ValueCheck(sample, tokens, padding)
    for first, bits in sample.pieces():
        if fingerprinter:
            fingerprinter.add_rows(first, bits)
        check.add_rows(first, bits)
    is_unusable = check.report(scanned)
    scanned.fingerprints = (
        fingerprinter.finish(scanned, is_unusable, padding) if fingerprinter else b""
    )


def _check(scanned: Scanned, sample: Sample, quick: bool) -> None:
    """Run the checks on an opened file, and record the results in `scanned`."""
    scanned.layout, scanned.dtype = sample.parts.layout, sample.dtype
    scanned.shows = "states" if sample.parts.token_ids else "nothing"
    rows, *scanned.row_shape = sample.shape
    padding = find_padding(sample, tokens := sample.token_ids())
    _check_token_list(scanned, sample, tokens)
    if rows and not quick:
        _check_values(scanned, sample, tokens, padding)
    if tokens is not None:
        scanned.tokens, scanned.tokens_digest = len(tokens), fingerprints.digest_of(tokens)
        scanned.highest_token = int(tokens.max(initial=0))
        if not any(f.kind == "zero-rows" and len(f.rows) == rows for f in scanned.findings):
            _check_token_values(scanned, tokens, padding)
        _check_loss_mask(scanned, sample)
    if scanned.layout != "safetensors" and not quick:
        verify_checksums(sample.file)
