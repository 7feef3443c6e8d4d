"""A vector that is saved under two tokens, after different ones, is wrong in one place."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowCollector
from .joins import Columns, Join

# Among billions of vectors, two hashes of 64 bits would be equal by chance.
_SHARED = "SELECT key FROM marks GROUP BY key, signs HAVING min(token) <> max(token)"
_MOST_TRIED = 16


class _Claim(NamedTuple):
    """That a vector is the state of this token, after those tokens."""

    token: int
    before: int

    def excludes(self, other: "_Claim") -> bool:
        return self.token != other.token and self.before != other.before


_Claims = dict[_Claim, dict[int, int]]
"""For each, the row by file."""


def _vectors(number: int, marks: Any) -> Columns:
    rows, columns = np.nonzero(marks["bytes"])
    return {
        "key": marks["bytes"][rows, columns],
        "signs": marks["signs"][rows, columns, 0].astype("u4"),
        "token": marks["token"][rows],
        "before": marks["before"][rows],
        "file": np.full(len(rows), number, "u4"),
        "row": rows.astype("u4"),
    }


def _claims(group: Columns) -> _Claims:
    claims: _Claims = defaultdict(dict)
    fields = (group[name].tolist() for name in ("token", "before", "file", "row"))
    for token, before, file, row in sorted(zip(*fields, strict=True)):
        claims[_Claim(token, before)][file] = row
    return claims


def _shown_to_be_wrong(claims: _Claims, unreliable: set[int]) -> set[int]:
    """Return the files that contradict a claim which more files make.

    Unreliable files have no vote, or two with the same stale vector would outvote its owner.
    """
    votes = {claim: len(rows.keys() - unreliable) for claim, rows in claims.items()}
    best = max(claims, key=votes.__getitem__)
    return {
        file
        for claim, rows in claims.items()
        if claim.excludes(best) and max(votes[claim], 1) < votes[best]
        for file in rows
    }


def _contradicted(claims: _Claims, damaged: set[int]) -> Iterator[tuple[_Claim, _Claim]]:
    """Each claim with a rival that is at least as well supported."""
    support = {claim: len(rows.keys() - damaged) for claim, rows in claims.items()}
    by_token = {claim.token: claim for claim in sorted(claims, key=support.__getitem__)}
    rivals = sorted(by_token.values(), key=support.__getitem__, reverse=True)[:_MOST_TRIED]
    for claim in claims:
        rival = next(filter(claim.excludes, rivals), None)
        if rival and support[rival] >= support[claim]:
            yield claim, rival


def foreign_rows(
    files: list[Scanned],
    marks_of: Callable[[Scanned], Any],
    join: Join,
    listed: set[str],
    outvoted: set[str],
) -> Iterator[Finding]:
    """`listed` are the files known to be damaged, and `outvoted` those with a prefix conflict."""
    parts = (_vectors(number, marks_of(file)) for number, file in enumerate(files))
    join.pick("vectors", len(files), parts, _SHARED)
    damaged = {number for number, file in enumerate(files) if file.path in listed}
    unreliable = damaged | {number for number, file in enumerate(files) if file.path in outvoted}
    for group in join.groups():
        damaged |= _shown_to_be_wrong(_claims(group), unreliable)
    unreliable |= damaged
    shared_rows: dict[int, RowCollector] = defaultdict(RowCollector)
    first_match: dict[int, tuple[int, int, int]] = {}
    for claims in map(_claims, join.groups()):
        for claim, rival in _contradicted(claims, unreliable):
            other, other_row = next(iter(claims[rival].items()))
            for file, row in claims[claim].items():
                shared_rows[file].add(row)
                match = (row, other, other_row)
                first_match[file] = min(first_match.get(file, match), match)
    for file, (first, other, other_row) in sorted(first_match.items()):
        detail = f"row {first} has the same values as row {other_row} of {files[other].path}"
        if file not in damaged:
            detail += "; nothing tells which of the two is right"
        rows = shared_rows[file].ranges()
        yield Finding(files[file].path, "foreign-rows", rows, detail, certain=file in damaged)
