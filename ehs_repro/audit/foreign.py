"""Finds `foreign-rows`: identical vectors that are saved for different tokens and prefixes.

A model does not produce the same vector for both, so at least one of the copies is wrong.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowCollector
from .joins import Columns, Join

# The query groups by sign bits as well as by hash, because among billions of vectors some 64-bit
# hashes collide by chance.
_SHARED_VECTORS_QUERY = (
    "SELECT key FROM fingerprints GROUP BY key, signs HAVING min(token) <> max(token)"
)
_MAX_RIVALS = 16


class _Claim(NamedTuple):
    """The token and prefix for which a file saved a hidden-state vector.

    In effect, the file claims that the model computes the vector for `token` after that prefix.
    """

    token: int
    before: int
    """A hash of the prefix: all the tokens that precede `token` in the file."""

    def excludes(self, other: "_Claim") -> bool:
        """Return True if one hidden-state vector cannot be right for both this claim and `other`.

        A claim is the token and prefix for which a file saved the vector. Two claims exclude each
        other if their tokens differ and their prefixes differ too.
        """
        return self.token != other.token and self.before != other.before


_Claims = dict[_Claim, dict[int, int]]
"""For one vector: each (token, prefix) that it is saved for, mapped to {file index: row}."""


def _vectors(number: int, fingerprints: Any) -> Columns:
    """Return a table with an entry for each hashed vector of the file with index `number`.

    The entry holds the vector's hash (`key`), some of its sign bits, its token, a hash of the
    preceding tokens (`before`), and its file and row.
    """
    rows, columns = np.nonzero(fingerprints["bytes"])
    return {
        "key": fingerprints["bytes"][rows, columns],
        "signs": fingerprints["signs"][rows, columns, 0].astype("u4"),
        "token": fingerprints["token"][rows],
        "before": fingerprints["before"][rows],
        "file": np.full(len(rows), number, "u4"),
        "row": rows.astype("u4"),
    }


def _claims(group: Columns) -> _Claims:
    """Return {(token, prefix hash): {file index: row}} for the copies of one hidden-state vector.

    `group` is a table with an entry for each place where an audited file holds that vector.
    """
    claims: _Claims = defaultdict(dict)
    fields = (group[name].tolist() for name in ("token", "before", "file", "row"))
    for token, before, file, row in sorted(zip(*fields, strict=True)):
        claims[_Claim(token, before)][file] = row
    return claims


def _outvoted_files(claims: _Claims, unreliable: set[int]) -> set[int]:
    """Return the indices of the files that save a vector for a different token than most files do.

    `claims` lists the files for each (token, prefix) that the vector is saved for. The majority
    needs at least two files. The files in `unreliable`, which have other damage, are not counted.
    Otherwise two files with the same stale vector would outvote the file that the vector belongs
    to.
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
    """Yield (claim, rival) for each doubtful claim about which token one vector belongs to.

    A claim is a (token, prefix) pair, and `claims` lists the files that save the vector for each
    pair. A claim is doubtful if a rival claim has a different token, a different prefix, and at
    least as many files. The files with an index in `damaged` are not counted.
    """
    support = {claim: len(rows.keys() - damaged) for claim, rows in claims.items()}
    by_token = {claim.token: claim for claim in sorted(claims, key=support.__getitem__)}
    rivals = sorted(by_token.values(), key=support.__getitem__, reverse=True)[:_MAX_RIVALS]
    for claim in claims:
        rival = next(filter(claim.excludes, rivals), None)
        if rival and support[rival] >= support[claim]:
            yield claim, rival


def foreign_rows(
    files: list[Scanned],
    fingerprints_of: Callable[[Scanned], Any],
    join: Join,
    damaged_paths: set[str],
    outvoted: set[str],
) -> Iterator[Finding]:
    """Yield a finding for each file that shares a vector with a different token of another file.

    The vector is taken to belong to the token that most files save it for. Two kinds of file do not
    count in that vote: `damaged_paths`, which are known to be damaged, and `outvoted`, whose rows
    differ from those of other files with the same token prefix. A finding counts as proof of damage
    (`certain`) only if the file lost the vote or is in `damaged_paths`.
    """
    parts = (_vectors(number, fingerprints_of(file)) for number, file in enumerate(files))
    join.pick("vectors", len(files), parts, _SHARED_VECTORS_QUERY)
    damaged = {number for number, file in enumerate(files) if file.path in damaged_paths}
    unreliable = damaged | {number for number, file in enumerate(files) if file.path in outvoted}
    for group in join.groups():
        damaged |= _outvoted_files(_claims(group), unreliable)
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
            detail += "; there is no evidence of which file is the correct one"
        rows = shared_rows[file].ranges()
        yield Finding(files[file].path, "foreign-rows", rows, detail, certain=file in damaged)
