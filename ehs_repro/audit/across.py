"""What shows only when the rows of a whole corpus are compared, with no model.

Two rows with the same bytes cannot both be right under different tokens and prefixes. And
rows that follow the same tokens must be alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..formats.audit_results import Finding, Scanned
from .marks import MARK, SIGN_BITS

_ROWS_AT_ONCE = 1 << 20
_UNLIKE_BITS = 0.3 * SIGN_BITS  # Unrelated rows differ in about half.
_ROW = np.dtype([*MARK.descr, ("file", "<u4"), ("row", "<u4")])
_MOST_COMPARED = 16
_DAMAGING = ("nan", "inf", "zero-rows", "partly-zero", "bad-token-ids")


def _groups(
    files: list[Scanned], read: Callable[[Scanned], bytes], key: str, is_odd: Any
) -> Iterator[Any]:
    """Rows that share `key`, where `is_odd` of two neighbours holds. Memory stays bounded."""
    passes = sum(file.tokens for file in files) // _ROWS_AT_ONCE + 1
    for share in range(passes):
        parts = []
        for number, file in enumerate(files):
            marks = np.frombuffer(read(file), MARK)
            wanted = (marks[key] != 0) & (marks[key] % np.uint64(passes) == share)
            for finding in file.findings:
                if finding.kind == "zero-layer":
                    wanted[:] = False
                elif finding.kind in _DAMAGING:
                    wanted[[row for row in finding.rows if row < len(wanted)]] = False
            part = np.zeros(np.count_nonzero(wanted), _ROW)
            part[list(MARK.names or ())] = marks[wanted]
            part["file"], part["row"] = number, np.flatnonzero(wanted)
            parts.append(part)
        rows = np.concatenate(parts)
        rows = rows[np.argsort(rows[key], kind="stable")]
        keys = np.ascontiguousarray(rows[key])
        pairs = np.flatnonzero(keys[1:] == keys[:-1])
        for odd in np.unique(keys[pairs[is_odd(rows[pairs], rows[pairs + 1])]]):
            yield rows[np.searchsorted(keys, odd) : np.searchsorted(keys, odd, "right")]


def _are_unlike(ones: Any, others: Any) -> Any:
    return np.unpackbits(ones["signs"] ^ others["signs"], axis=-1).sum(axis=-1) > _UNLIKE_BITS


def _are_strangers(ones: Any, others: Any) -> Any:
    return (ones["token"] != others["token"]) & (ones["before"] != others["before"])


def _outvoted(group: Any) -> Any:
    """Those unlike a row that most of the group, and at least two, are like."""
    unlike = _are_unlike(group[:_MOST_COMPARED, None], group[None])
    best = unlike[unlike.sum(axis=1).argmin()]
    return group[best] if 2 * best.sum() < len(group) else group[:0]


def compare_rows(files: list[Scanned], read: Callable[[Scanned], bytes]) -> Iterator[Finding]:
    """`files` are all of one shape."""
    conflicts: dict[int, list[int]] = defaultdict(list)
    for group in _groups(files, read, "prefix", _are_unlike):
        for odd in _outvoted(group):
            conflicts[int(odd["file"])].append(int(odd["row"]))
    for number, rows in sorted(conflicts.items()):
        detail = "other files agree on what follows these tokens, and this one does not"
        yield Finding(files[number].path, "prefix-conflict", sorted(rows), detail)
    yield from _foreign(files, list(_groups(files, read, "bytes", _are_strangers)), set(conflicts))


def _foreign(files: list[Scanned], groups: list[Any], suspects: set[int]) -> Iterator[Finding]:
    """The blame goes to the file that more speaks against. Failing that, to both."""
    suspects |= {number for number, file in enumerate(files) if file.findings}
    partners: dict[int, set[int]] = defaultdict(set)
    for group in groups:
        for number in group["file"].tolist():
            partners[number].update(group["file"][:_MOST_COMPARED].tolist())
        if len(set(group["file"])) == 1:
            suspects.add(int(group["file"][0]))
    found: dict[int, dict[int, str]] = defaultdict(dict)
    for group in groups:
        tokens, votes = np.unique(group["token"], return_counts=True)
        doubts = [
            (
                votes[tokens == each["token"]][0] < votes.max(),
                each["file"] in suspects,
                len(partners[each["file"]]),
            )
            for each in group
        ]
        is_clear = min(doubts) != max(doubts)
        trusted = group[doubts.index(min(doubts))]
        for each, doubt in zip(group, doubts, strict=True):
            if not is_clear or (doubt > min(doubts) and each["token"] != trusted["token"]):
                twin = next(other for other in (trusted, *group) if other["token"] != each["token"])
                detail = f"the same bytes as row {twin['row']} of {files[twin['file']].path}"
                is_own = twin["file"] == each["file"]
                if not (is_clear or is_own):
                    detail += "; nothing tells which of the two is right"
                found[int(each["file"])][int(each["row"])] = detail
    for number, details in sorted(found.items()):
        first = min(details)
        yield Finding(
            files[number].path, "foreign-rows", sorted(details), f"row {first} has {details[first]}"
        )
