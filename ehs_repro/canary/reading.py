"""A saved file, as the judge takes it: what is wrong with it by itself, and its rows made small."""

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

_SKETCH = 256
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
_BEYOND_BFLOAT16 = 0b111  # The bits of a float16 that a bfloat16 has no room for.


@dataclass
class Saved:
    """One request's file."""

    tokens: list[int]
    """Those that it should hold."""
    faults: list[Finding] = field(default_factory=list)
    rows: Any = None
    """[tokens, columns, values], if it has one for each token."""
    token_ids: list[int] | None = None
    shape: list[int] | None = None
    reference: "Saved | None" = None
    """A request with the same first tokens that was sent alone."""
    has_other_last_token: bool = False
    """Whether its last token differs from the reference's, so that its last row has to differ."""

    def report(self, kind: Kind, message: str, **fields: Any) -> None:
        self.faults.append(Finding(kind=kind, message=message, **fields))


def _sketched(values: Any) -> Any:
    """Sums with fixed random signs keep distances, and a gigabyte of rows becomes megabytes."""
    hidden = values.shape[2]
    signed = values * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), hidden)
    padded = np.pad(signed, ((0, 0), (0, 0), (0, -hidden % min(hidden, _SKETCH))))
    return padded.reshape(*values.shape[:2], -1, min(hidden, _SKETCH)).sum(axis=2)


def _fits_bfloat16(bits: Any) -> bool:
    """The tiniest values are left out, as float16 shifts their digits down."""
    normal = bits[bits & _EXPONENT != 0]
    return bool(normal.size) and not (normal & _BEYOND_BFLOAT16).any()


def _check_what_every_file_would_share(saved: Saved, sample: Sample) -> None:
    """No comparison can see these."""
    _, bits = next(sample.pieces())
    first, second = np.array_split(bits, 2, axis=2)
    if bits.any() and np.array_equal(first, second):
        saved.report("wrong-values", "the second half of each vector is a copy of the first")
    # A lone column may be the embedding, which rightly has the bits of a bfloat16 checkpoint.
    if sample.dtype == "F16" and sample.shape[1] > 1 and _fits_bfloat16(bits):
        saved.report(
            "wrong-format", "it is float16 made from bfloat16, where large values overflow"
        )


def _is_a_fault_of_a_server(damage: audit_results.Finding) -> bool:
    """Most of audit's doubts are about other tools' layouts, and vLLM's own layout is known."""
    may_be_the_models = damage.kind in ("huge", "tiny") or damage.detail == ZEROED_IDS
    return damage.certain or not may_be_the_models


def _report_damage(saved: Saved, damage: audit_results.Finding, rows: int | None) -> None:
    details = {"bad-token-ids": "token-ids"} | ({"row-count": "no-rows"} if rows == 0 else {})
    message = audit_results.KINDS[damage.kind] + (f" ({damage.detail})" if damage.detail else "")
    kind = _KINDS.get(damage.kind, "wrong-format")
    saved.report(kind, f"its file: {message}", rows=[*damage.rows], detail=details.get(damage.kind))


def read(path: Path, saved: Saved, in_full: bool) -> None:
    scanned = scan_file(str(path), quick=False)
    if scanned.unjudged:
        raise NoVerdictError(f"{path}: {scanned.unjudged}.")
    if scanned.row_shape:
        with layouts.opened(str(path)) as sample, np.errstate(all="ignore"):
            saved.shape, ids = [*sample.shape], sample.token_ids()
            saved.token_ids = None if ids is None else ids.tolist()
            if 0 < sample.shape[0] == scanned.tokens:
                _check_what_every_file_would_share(saved, sample)
                pieces = sample.values()
                saved.rows = np.concatenate([*(pieces if in_full else map(_sketched, pieces))])
    elif not scanned.findings:
        saved.report("wrong-format", "its file holds no hidden states")
    for damage in filter(_is_a_fault_of_a_server, scanned.findings):
        _report_damage(saved, damage, saved.shape[0] if saved.shape else None)
