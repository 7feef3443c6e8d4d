"""In one run, the rows that follow the same tokens must be alike, in every column."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowCollector
from ..saved_files.fingerprints import SIGN_BITS
from .joins import Columns, Join
from .runs import ENOUGH_TO_BE_MEANT

_UNLIKE_BITS = 0.3 * SIGN_BITS  # Unrelated rows differ in about half.
_SAME_RUN_BITS = 0.04 * SIGN_BITS  # About what an error of 0.1 of a vector's length flips.
_LEAST_AGREEING_ROWS = 2
_LEAST_VOTERS = 3
_MOST_WITNESSES = 2
_MOST_COMPARED = 16
_DISPUTED = f"""
SELECT DISTINCT key FROM marks JOIN (
    SELECT key, arg_min(low, file) AS first_low, arg_min(high, file) AS first_high
    FROM marks GROUP BY key HAVING count(*) >= {_LEAST_VOTERS}
) USING (key)
WHERE bit_count(xor(low, first_low)) + bit_count(xor(high, first_high)) > {_UNLIKE_BITS}
"""


def _shared_lengths(files: list[Scanned], marks_of: Callable[[Scanned], Any]) -> list[int]:
    """For each file, a number of rows past which too few others have the same tokens."""
    probes = []
    for file in files:
        prefixes = marks_of(file)["prefix"]
        probes.append(prefixes[(1 << np.arange(len(prefixes).bit_length())) - 1])
    values, counts = np.unique(np.concatenate(probes), return_counts=True)
    # A damaged row has no mark. It says nothing of those after it, and costs the others a vote.
    is_shared = (counts >= _LEAST_VOTERS - 1) | (values == 0)
    shared = (np.flatnonzero(is_shared[np.searchsorted(values, each)]) for each in probes)
    return [(2 << int(each[-1])) - 1 if each.size else 0 for each in shared]


def _signs(number: int, marks: Any) -> Columns:
    (rows,), columns = np.nonzero(marks["prefix"]), marks["signs"].shape[1]
    return {
        "key": (marks["prefix"][rows, None] + np.arange(columns, dtype="u8")).ravel(),
        "low": marks["signs"][rows, :, 0].ravel(),
        "high": marks["signs"][rows, :, 1].ravel(),
        "file": np.full(len(rows) * columns, number, "u4"),
        "row": rows.repeat(columns).astype("u4"),
    }


def _most_alike(signs: Any) -> Any:
    """Which of them are like the one that most are like."""
    step = max(len(signs) // _MOST_COMPARED, 1)
    apart = (np.unpackbits(signs ^ each, axis=1).sum(axis=1) for each in signs[::step])
    return max((bits <= _UNLIKE_BITS for bits in apart), key=np.count_nonzero)


def _outvoted(group: Columns) -> Iterator[tuple[int, int, list[int]]]:
    """Yield the file and row of each vector that is unlike the majority, and some of the winners.

    There are no winners to check against if several files differ in the same way, as a run would.
    """
    signs = np.stack([group["low"], group["high"]], axis=1).view("u1")
    agrees = _most_alike(signs)
    if agrees.all() or 2 * agrees.sum() <= len(agrees):
        return
    winners = np.sort(group["file"][agrees])[:_MOST_WITNESSES].tolist()
    may_be_meant = _most_alike(signs[~agrees])
    may_be_meant &= may_be_meant.sum() >= ENOUGH_TO_BE_MEANT
    files, rows = group["file"][~agrees].tolist(), group["row"][~agrees].tolist()
    for file, row, is_meant in zip(files, rows, may_be_meant.tolist(), strict=True):
        yield file, row, [] if is_meant else winners


def _are_of_one_run(own: Any, other: Any) -> bool:
    """Return True if the two files' shared rows, apart from the conflicts, are nearly identical.

    A neighbouring layer or a fine-tuned model gives rows that are only roughly alike. Row 0 does
    not count, since an attention sink's state is much the same in every layer.
    """
    own, other = own[1 : len(other)], other[1 : len(own)]
    shared = (own["prefix"] == other["prefix"]) & (own["prefix"] != 0)
    differing = (own["signs"][shared] ^ other["signs"][shared]).view("u1")
    bits = np.unpackbits(differing, axis=2).sum(axis=2).max(axis=1, initial=0)
    identical = np.count_nonzero(bits <= _SAME_RUN_BITS)
    return bool(identical >= max(_LEAST_AGREEING_ROWS, np.count_nonzero(bits <= _UNLIKE_BITS) / 2))


def prefix_conflicts(
    files: list[Scanned], marks_of: Callable[[Scanned], Any], join: Join
) -> list[Finding]:
    """`files` are all of one shape."""
    if len(files) < _LEAST_VOTERS:
        return []
    shared = [(at, rows) for at, rows in enumerate(_shared_lengths(files, marks_of)) if rows]
    parts = (_signs(at, marks_of(files[at])[:rows]) for at, rows in shared)
    join.pick("shared prefixes", len(shared), parts, _DISPUTED)
    conflicts: dict[int, RowCollector] = defaultdict(RowCollector)
    witnesses: dict[int, tuple[int, list[int]]] = {}
    for group in join.groups():
        for file, row, winners in _outvoted(group):
            conflicts[file].add(row)
            if winners:  # Those at its last conflict share the longest prefix with it.
                witnesses[file] = max(witnesses.get(file, (row, winners)), (row, winners))
    findings = []
    for file, rows in sorted(conflicts.items()):
        own, (_, winners) = marks_of(files[file]), witnesses.get(file, (0, []))
        is_certain = any(_are_of_one_run(own, marks_of(files[winner])) for winner in winners)
        detail = "other files agree on what follows these tokens, and this one does not"
        detail += "" if is_certain else "; it may be of another run"
        path = files[file].path
        findings.append(Finding(path, "prefix-conflict", rows.ranges(), detail, certain=is_certain))
    return findings
