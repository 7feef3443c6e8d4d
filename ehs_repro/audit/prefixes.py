"""In one run, the rows that follow the same tokens must be alike, in every column."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..formats.audit_results import Finding, Scanned
from .joins import Columns, Join
from .marks import SIGN_BITS
from .runs import ENOUGH_TO_BE_MEANT

_UNLIKE_BITS = 0.3 * SIGN_BITS  # Unrelated rows differ in about half.
_LEAST_VOTERS = 3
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


def _outvoted(group: Columns, folders: Any) -> Iterator[tuple[int, int, bool]]:
    """The file and row of each that is unlike a majority, and whether it is surely wrong."""
    signs = np.stack([group["low"], group["high"]], axis=1).view("u1")
    agrees = _most_alike(signs)
    if agrees.all() or 2 * agrees.sum() <= len(agrees):
        return
    files, rows = group["file"][~agrees], group["row"][~agrees]
    may_be_meant = _most_alike(signs[~agrees])
    may_be_meant &= may_be_meant.sum() >= ENOUGH_TO_BE_MEANT
    is_certain = np.isin(folders[files], folders[group["file"][agrees]]) & ~may_be_meant
    yield from zip(files.tolist(), rows.tolist(), is_certain.tolist(), strict=True)


def prefix_conflicts(
    files: list[Scanned], marks_of: Callable[[Scanned], Any], join: Join
) -> list[Finding]:
    """`files` are all of one shape."""
    if len(files) < _LEAST_VOTERS:
        return []
    shared = [(at, rows) for at, rows in enumerate(_shared_lengths(files, marks_of)) if rows]
    parts = (_signs(at, marks_of(files[at])[:rows]) for at, rows in shared)
    join.pick("shared prefixes", len(shared), parts, _DISPUTED)
    _, folders = np.unique([file.folder for file in files], return_inverse=True)
    conflicts: dict[int, set[int]] = defaultdict(set)
    certain: set[int] = set()
    for group in join.groups():
        for file, row, is_certain in _outvoted(group, folders):
            conflicts[file].add(row)
            certain.update([file] if is_certain else [])
    findings = []
    for file, rows in sorted(conflicts.items()):
        detail = "other files agree on what follows these tokens, and this one does not"
        if file not in certain:
            detail += "; it may be of another run"
        path = files[file].path
        findings.append(
            Finding(path, "prefix-conflict", sorted(rows), detail, certain=file in certain)
        )
    return findings
