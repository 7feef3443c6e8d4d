"""The data types of an audit's results, for one file and for the whole set of files.

An interrupted scan saves `Scanned` and `Finding` objects so that it can resume. Later releases read
those too, so the names of the saved fields must not change.
"""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from .row_ranges import RowRanges

MAX_MISSING_LISTED = 100_000
NO_ROWS = RowRanges()

KINDS = {
    "unreadable": "the file is not valid for its format",
    "truncated": "the file is shorter than its header says",
    "bad-checksum": "the contents do not match the file's checksum",
    "missing-key": "the hidden states or the token ids are missing",
    "bad-shape": "the hidden states or token ids have an unexpected shape or dtype",
    "row-count": "the number of rows differs from the number of token ids",
    "nan": "rows contain NaN",
    "inf": "rows contain infinity",
    "zero-rows": "rows are zero in some or all saved layers",
    "partly-zero": "part of a hidden-state vector is zero",
    "constant": "all or part of a hidden-state vector is filled with one repeated value",
    "huge": "rows have implausibly large values",
    "tiny": "rows have implausibly small values",
    "zero-layer": "one saved layer (column) is zero for every token",
    "duplicate-columns": "two saved layers (columns) are identical",
    "bad-token-ids": "token ids are negative or not integers, or all or a long stretch are 0",
    "bad-mask": "the loss mask has the wrong length, or a negative or non-finite weight",
    "bad-scale": "an fp8 scale is missing, zero, negative or not finite",
    "foreign-rows": "two different tokens have an identical vector, so one row is a stray copy",
    "prefix-conflict": "rows for a prompt prefix differ from those in other files with that prefix",
    "wrong-tokens": "the token ids differ from those of the file's sample in --dataset",
    "odd-shape": "the number of layers or the hidden size differs from most files",
    "odd-dtype": "the dtype differs from most files",
    "missing-file": "a gap in the file numbers, a manifest or a .lock file shows a missing file",
    "wrong-layer": "a saved layer (column) holds a different layer of the model than expected",
    "wrong-rows": "rows differ from what the model computes",
    "wrong-for-drafter": "the columns, the hidden size or the token ids do not fit --drafter",
    "since": "the file was written at or after the --since time",
}
"""Each kind of finding, with the description that reports print for it."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong with one file. `kind` is a key of KINDS."""

    path: str
    kind: str
    rows: RowRanges = NO_ROWS
    detail: str = ""
    numbers: tuple[int, int] | None = None
    """For a long range of missing files such as hs_20 to hs_90, the first and last number.

    `path` names the first missing file.
    """
    certain: bool = True
    """True if no healthy file could look like this. Only then does --regenerate list the file."""


@dataclass(frozen=True)
class Unjudged:
    """A file or folder that could not be checked, and so may be either damaged or healthy."""

    path: str
    reason: str
    """A clause that completes "not judged, because ..."."""


@dataclass(slots=True)
class Scanned:
    """The result of scanning one file by itself."""

    path: str
    findings: list[Finding] = field(default_factory=list)
    being_written: bool = False
    dtype: str | None = None
    row_shape: list[int] | None = None
    """[layers, hidden size], or None if the file's hidden states could not be located."""
    layout: str = "safetensors"
    """How the tensors are arranged: "safetensors", "specforge", "modelopt" or "flat"."""
    shows: Literal["states", "tokens", "nothing"] = "nothing"
    """What the contents show the file to be.

    "states" is a hidden-state file. "tokens" has only token ids, and so may be a dataset. "nothing"
    means that the contents do not show what the file is.
    """
    unjudged: str | None = None
    """Why the file could not be checked, if it could not."""
    skipped: str | None = None
    """Why the file was ignored, if it is not a hidden-state file."""
    tokens: int = 0
    """The number of token ids."""
    highest_token: int = 0
    tokens_digest: int | None = None
    """A hash of the token ids, for comparison with --dataset."""
    zeroed_end: tuple[int, int] | None = None
    """(token id, row count) if the only zero rows are repeats of one token at the start or end.

    Such rows may be padding.
    """
    fingerprints: bytes = b""
    """Hashes and sign bits of each row, to compare across files. See `saved_files.fingerprints`."""

    @property
    def folder(self) -> str:
        """The file's folder. It is a string, because building a million Paths takes seconds."""
        return os.path.dirname(self.path) or "."  # noqa: PTH120

    def report(
        self, kind: str, detail: str = "", rows: RowRanges = NO_ROWS, certain: bool = True
    ) -> None:
        """Add a finding about this file."""
        self.findings.append(Finding(self.path, kind, rows, detail, certain=certain))

    def with_path(self, path: str) -> "Scanned":
        """Return a copy of this result under another path to the same file."""
        findings = [replace(finding, path=path) for finding in self.findings]
        return replace(self, path=path, findings=findings)


@dataclass(frozen=True)
class Run:
    """A group of hidden-state files that seem to have been written by one generation job.

    The audit compares a file's shape, dtype and rows for a shared prefix only within its group.
    """

    folders: list[str]
    files: int
    row_shape: list[int]
    dtype: str


@dataclass
class Comparison:
    """The result of comparing a sample of files with the model, for `audit --model`."""

    num_layers: int = 0
    files: int = 0
    """The number of files that were recomputed."""
    columns: list[int | None] = field(default_factory=list)
    """For each saved layer, the model's layer id that it matches in most files, or None.

    For a model with N layers, N + 1 stands for the state after the final norm.
    """
    findings: list[Finding] = field(default_factory=list)
    unjudged: list[Unjudged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    healthy: set[str] = field(default_factory=set)
    """The paths of the files in which every row matches the model."""

    def describe(self, state: int | None) -> str:
        """Describe the layer id `state` for a report, as in "layer 3".

        None means that the saved values match no layer. The last layer is described as before or
        after the final norm.
        """
        if state is None:
            return "values that match no layer of this model"
        if state >= self.num_layers:
            side = "before" if state == self.num_layers else "after"
            return f"layer {self.num_layers}, {side} the final norm"
        return f"layer {state}"


@dataclass(frozen=True)
class Picture:
    """A heat map of one file, in which consecutive rows are merged into bands."""

    rows: int
    cells: list[list[float | str]]
    """For each saved layer and band of rows: the mean magnitude, on a log scale from 0 to 1.

    The cell is "zero" or "nan" instead if the band contains a zero or non-finite vector.
    """


@dataclass(frozen=True)
class Audit:
    """The results of a whole audit, from which every report is written."""

    paths: list[str]
    findings: list[Finding]
    being_written: list[str]
    quick: bool
    comparison: Comparison | None
    unjudged: list[Unjudged]
    skipped: dict[str, int]
    """The number of files that were skipped, by reason."""
    runs: list[Run]

    @property
    def files(self) -> int:
        return len(self.paths)

    @property
    def lists_every_gap(self) -> bool:
        """Whether --regenerate names every file in each long range of missing numbered files.

        Such a range, as in hs_20 to hs_90, is a single finding. If the ranges add up to more than
        100,000 files, the numbers are probably sparse on purpose, so they are not expanded.
        """
        gaps = (each.numbers for each in self.findings if each.numbers)
        return sum(last - first for first, last in gaps) <= MAX_MISSING_LISTED

    @property
    def in_doubt(self) -> set[str]:
        """The paths of the files that look suspicious, but have no finding that proves damage."""
        return {each.path for each in self.findings} - {f.path for f in self.findings if f.certain}

    @cached_property
    def to_regenerate(self) -> list[str]:
        """The sorted paths that --regenerate lists.

        These are the files that are certainly damaged or missing, and those that were written at or
        after the --since time.
        """
        paths = {finding.path for finding in self.findings if finding.certain}
        gaps = [(Path(each.path), *each.numbers) for each in self.findings if each.numbers]
        if self.lists_every_gap:
            for path, first, last in gaps:
                names = (path.name.replace(str(first), str(n)) for n in range(first, last + 1))
                paths.update(str(path.with_name(name)) for name in names)
        return sorted(paths)
