"""Finds `prefix-conflict`: rows that differ from other files' rows for the same token prefix.

A causal model's hidden state depends only on the tokens up to that position. Files from one
generation job that start with the same tokens must therefore have nearly equal rows there, in every
saved layer. Rows are compared by a sample of their values' sign bits, and the rows of the majority
are taken to be correct.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowCollector
from ..saved_files.fingerprints import SIGN_BITS
from .joins import Columns, Join
from .runs import MIN_FILES_OF_ANOTHER_RUN

_MAX_SIMILAR_BITS = 0.3 * SIGN_BITS  # Unrelated vectors differ in about half of their sign bits.
# An error of 0.1 times a vector's length flips about this many sign bits.
_SAME_RUN_BITS = 0.04 * SIGN_BITS
_MIN_AGREEING_ROWS = 2
_MIN_VOTERS = 3
_MAX_MAJORITY_FILES = 2
_MAX_COMPARED = 16
_DISPUTED_PREFIXES_QUERY = f"""
SELECT DISTINCT key FROM fingerprints JOIN (
    SELECT key, arg_min(low, file) AS first_low, arg_min(high, file) AS first_high
    FROM fingerprints GROUP BY key HAVING count(*) >= {_MIN_VOTERS}
) USING (key)
WHERE bit_count(xor(low, first_low)) + bit_count(xor(high, first_high)) > {_MAX_SIMILAR_BITS}
"""


def _shared_lengths(files: list[Scanned], fingerprints_of: Callable[[Scanned], Any]) -> list[int]:
    """Return, for each file, an upper bound on how many leading tokens it shares with other files.

    Rows past the bound have no row to be compared with, so they need not be loaded. To find the
    bound, only the token prefixes whose length is a power of two are compared.
    """
    sampled_hashes = []
    for file in files:
        prefixes = fingerprints_of(file)["prefix"]
        sampled_hashes.append(prefixes[(1 << np.arange(len(prefixes).bit_length())) - 1])
    values, counts = np.unique(np.concatenate(sampled_hashes), return_counts=True)
    # A damaged row's prefix hash is 0. The rows after it may still be shared, so it counts as
    # shared. It also lowers the count of its true prefix by one, so the threshold is one lower.
    is_shared = (counts >= _MIN_VOTERS - 1) | (values == 0)
    shared = (np.flatnonzero(is_shared[np.searchsorted(values, each)]) for each in sampled_hashes)
    return [(2 << int(each[-1])) - 1 if each.size else 0 for each in shared]


def _signs(number: int, fingerprints: Any) -> Columns:
    """Return a table of the sampled sign bits of each vector in the file with index `number`.

    An entry's `key` is a hash of the token prefix plus the index of the saved layer, so vectors
    that should be nearly equal have the same key in every file.
    """
    (rows,), columns = np.nonzero(fingerprints["prefix"]), fingerprints["signs"].shape[1]
    return {
        "key": (fingerprints["prefix"][rows, None] + np.arange(columns, dtype="u8")).ravel(),
        "low": fingerprints["signs"][rows, :, 0].ravel(),
        "high": fingerprints["signs"][rows, :, 1].ravel(),
        "file": np.full(len(rows) * columns, number, "u4"),
        "row": rows.repeat(columns).astype("u4"),
    }


def _largest_similar_group(signs: Any) -> Any:
    """Return a mask of the largest group of vectors whose sign bits mostly agree.

    `signs` has one row of packed sign bits for each vector.
    """
    step = max(len(signs) // _MAX_COMPARED, 1)
    distances = (np.unpackbits(signs ^ each, axis=1).sum(axis=1) for each in signs[::step])
    return max((bits <= _MAX_SIMILAR_BITS for bits in distances), key=np.count_nonzero)


def _outvoted(group: Columns) -> Iterator[tuple[int, int, list[int]]]:
    """Yield (file, row, majority files) for each vector that disagrees with most of `group`.

    Two vectors disagree if over 30% of their sampled sign bits differ. `group` holds the sign bits
    that several files saved for one token prefix and layer. The third item lists two files of the
    majority, for the caller to compare with. It is empty if three or more files differ in the same
    way, because those files may come from a job with another model or other layer ids.
    """
    signs = np.stack([group["low"], group["high"]], axis=1).view("u1")
    agrees = _largest_similar_group(signs)
    if agrees.all() or 2 * agrees.sum() <= len(agrees):
        return
    winners = np.sort(group["file"][agrees])[:_MAX_MAJORITY_FILES].tolist()
    may_be_another_run = _largest_similar_group(signs[~agrees])
    may_be_another_run &= may_be_another_run.sum() >= MIN_FILES_OF_ANOTHER_RUN
    files, rows = group["file"][~agrees].tolist(), group["row"][~agrees].tolist()
    for file, row, is_another_run in zip(files, rows, may_be_another_run.tolist(), strict=True):
        yield file, row, [] if is_another_run else winners


def _are_from_same_run(own: Any, other: Any) -> bool:
    """Return True if two files seem to come from the same model and layer ids.

    `own` and `other` are the files' row fingerprints, which include sampled sign bits. Of the rows
    that have the same token prefix and are roughly similar, at least two and at least half must be
    nearly identical. A neighbouring layer or a fine-tuned model gives rows that are only roughly
    similar. Row 0 is ignored, because it is an attention sink, whose state is much the same in
    every layer.
    """
    own, other = own[1 : len(other)], other[1 : len(own)]
    shared = (own["prefix"] == other["prefix"]) & (own["prefix"] != 0)
    differing = (own["signs"][shared] ^ other["signs"][shared]).view("u1")
    bits = np.unpackbits(differing, axis=2).sum(axis=2).max(axis=1, initial=0)
    identical = np.count_nonzero(bits <= _SAME_RUN_BITS)
    return bool(
        identical >= max(_MIN_AGREEING_ROWS, np.count_nonzero(bits <= _MAX_SIMILAR_BITS) / 2)
    )


def prefix_conflicts(
    files: list[Scanned], fingerprints_of: Callable[[Scanned], Any], join: Join
) -> list[Finding]:
    """Return a finding for each file whose rows differ from most files' rows for the same tokens.

    Only rows whose whole token prefix is equal are compared. They differ if, in some layer, over
    30% of their sampled sign bits do. All of `files` must have the same row shape. A finding counts
    as proof of damage (`certain`) only if the file's other rows show that it comes from the same
    model and layer ids as the majority.
    """
    if len(files) < _MIN_VOTERS:
        return []
    shared = [(at, rows) for at, rows in enumerate(_shared_lengths(files, fingerprints_of)) if rows]
    parts = (_signs(at, fingerprints_of(files[at])[:rows]) for at, rows in shared)
    join.pick("shared prefixes", len(shared), parts, _DISPUTED_PREFIXES_QUERY)
    conflicts: dict[int, RowCollector] = defaultdict(RowCollector)
    majority_files: dict[int, tuple[int, list[int]]] = {}
    for group in join.groups():
        for file, row, winners in _outvoted(group):
            conflicts[file].add(row)
            # Keep the majority files of the last conflicting row, which share the longest prefix.
            if winners:
                majority_files[file] = max(majority_files.get(file, (row, winners)), (row, winners))
    findings = []
    for file, rows in sorted(conflicts.items()):
        own, (_, winners) = fingerprints_of(files[file]), majority_files.get(file, (0, []))
        is_certain = any(
            _are_from_same_run(own, fingerprints_of(files[winner])) for winner in winners
        )
        detail = "these rows differ from those of most other files that start with the same tokens"
        detail += "" if is_certain else "; the file may come from a different model or layer ids"
        path = files[file].path
        findings.append(Finding(path, "prefix-conflict", rows.ranges(), detail, certain=is_certain))
    return findings
