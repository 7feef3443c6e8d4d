"""Reads one saved file, records the damage visible in that file alone, and keeps its states.

The states are normally kept as a low-dimensional projection, to save memory.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import NoVerdictError
from ..formats import audit_results
from ..results import Finding, Kind
from ..saved_files import layouts
from ..saved_files.layouts.sample import Sample
from ..saved_files.scan import ZEROED_IDS, scan_file

_PROJECTED_SIZE = 256
_KINDS: dict[str, Kind] = {
    "nan": "nan",
    "inf": "nan",
    "zero-rows": "zeros",
    "partly-zero": "zeros",
    "zero-layer": "zeros",
    "constant": "wrong-values",
    "huge": "wrong-values",
    "tiny": "wrong-values",
    "foreign-rows": "shifted",
    "duplicate-columns": "other-layer",
    "row-count": "missing-rows",
    "truncated": "unfinished-file",
}
_EXPONENT = 0x7C00
_BEYOND_BFLOAT16 = 0b111  # The mantissa bits that float16 has and bfloat16 does not.


@dataclass
class SavedFile:
    """What one request should have saved, and what its file actually holds."""

    tokens: list[int]
    """The token ids that the file should hold."""
    faults: list[Finding] = field(default_factory=list)
    rows: Any = None
    """The states, shaped [tokens, columns, values], or None unless the file has a row per token."""
    token_ids: list[int] | None = None
    """The token ids that the file actually holds."""
    shape: list[int] | None = None
    reference: "SavedFile | None" = None
    """The file to compare with: that of a request with the same leading tokens, sent alone."""
    has_other_last_token: bool = False
    """Whether the last token differs from the reference's, so that the last row must differ too."""

    def report(self, kind: Kind, message: str, **fields: Any) -> None:
        """Add a finding to this file's faults."""
        self.faults.append(Finding(kind=kind, message=message, **fields))


def _projected(values: Any) -> Any:
    """Project each vector to at most 256 values, by summing its elements with fixed random signs.

    The projection roughly preserves distances, and turns a gigabyte of rows into megabytes.
    """
    hidden = values.shape[2]
    signed = values * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), hidden)
    padded = np.pad(signed, ((0, 0), (0, 0), (0, -hidden % min(hidden, _PROJECTED_SIZE))))
    return padded.reshape(*values.shape[:2], -1, min(hidden, _PROJECTED_SIZE)).sum(axis=2)


def _fits_bfloat16(bits: Any) -> bool:
    """Return True if the float16 bit patterns have no more precision than bfloat16.

    Subnormal values are ignored, because float16 shifts their digits into the low bits.
    """
    normal = bits[bits & _EXPONENT != 0]
    return bool(normal.size) and not (normal & _BEYOND_BFLOAT16).any()


def _check_systematic_faults(saved: SavedFile, sample: Sample) -> None:
    """Report vectors whose second half copies the first, and float16 converted from bfloat16.

    Such faults affect every file equally, so comparing files cannot reveal them.
    """
    _, bits = next(sample.pieces())
    first, second = np.array_split(bits, 2, axis=2)
    if bits.any() and np.array_equal(first, second):
        saved.report(
            "wrong-values", "the second half of each saved vector is a copy of its first half"
        )
    # Skip files with one column: it may be the embedding, whose values legitimately have only
    # bfloat16 precision when the checkpoint is bfloat16.
    if sample.dtype == "F16" and sample.shape[1] > 1 and _fits_bfloat16(bits):
        saved.report(
            "wrong-format",
            "the states were converted from bfloat16 to float16, in which large values overflow",
        )


def _counts_as_fault(damage: audit_results.Finding) -> bool:
    """Return True if a finding of `audit`'s scanner counts as a fault of the server.

    Most findings that `audit` marks uncertain are so only because it does not know which tool wrote
    the file. Here the writer is vLLM, so those count. Uncertain huge or tiny values and zeroed
    token ids do not count, since a healthy model can produce them.
    """
    may_be_legitimate = damage.kind in ("huge", "tiny") or damage.detail == ZEROED_IDS
    return damage.certain or not may_be_legitimate


def _report_damage(saved: SavedFile, damage: audit_results.Finding, rows: int | None) -> None:
    """Convert a finding of `audit`'s file scanner to a `canary` finding, and add it to `saved`.

    `rows` is the number of rows in the file, or None if that is unknown.
    """
    details = {"bad-token-ids": "token-ids"} | ({"row-count": "no-rows"} if rows == 0 else {})
    message = audit_results.KINDS[damage.kind] + (f" ({damage.detail})" if damage.detail else "")
    kind = _KINDS.get(damage.kind, "wrong-format")
    saved.report(
        kind,
        f"the saved file is damaged: {message}",
        rows=[*damage.rows],
        detail=details.get(damage.kind),
    )


def read(path: Path, saved: SavedFile, in_full: bool) -> None:
    """Fill `saved` with the file's rows, token ids, shape and faults.

    Unless `in_full` is set, each vector is projected to at most 256 values to save memory.
    """
    scanned = scan_file(str(path), quick=False)
    if scanned.unjudged:
        raise NoVerdictError(f"{path}: {scanned.unjudged}.")
    if scanned.row_shape:
        with layouts.opened(str(path)) as sample, np.errstate(all="ignore"):
            saved.shape, ids = [*sample.shape], sample.token_ids()
            saved.token_ids = None if ids is None else ids.tolist()
            if 0 < sample.shape[0] == scanned.tokens:
                _check_systematic_faults(saved, sample)
                pieces = sample.values()
                saved.rows = np.concatenate([*(pieces if in_full else map(_projected, pieces))])
    elif not scanned.findings:
        saved.report("wrong-format", "the saved file holds no hidden states")
    for damage in filter(_counts_as_fault, scanned.findings):
        _report_damage(saved, damage, saved.shape[0] if saved.shape else None)
