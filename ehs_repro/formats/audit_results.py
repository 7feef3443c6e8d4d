"""What an audit can say about a file, and about a corpus."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from .row_ranges import RowRanges

MOST_LISTED = 100_000
NO_ROWS = RowRanges()

KINDS = {
    "unreadable": "is not a valid file of its kind",
    "truncated": "shorter than its header says",
    "bad-checksum": "contents that fail the file's own checksum",
    "missing-key": "lacks its states or its token ids",
    "bad-shape": "not [tokens, layers, hidden] floats",
    "row-count": "rows and token ids differ in number",
    "nan": "rows with NaN",
    "inf": "rows with infinity",
    "zero-rows": "rows that are zero, in all columns or some",
    "partly-zero": "vectors with a part that is zero",
    "constant": "vectors, or parts of them, of one value",
    "huge": "rows with far too large values",
    "tiny": "rows with far too small values",
    "zero-layer": "a column that is all zero",
    "duplicate-columns": "two columns that are copies",
    "bad-token-ids": "token ids that are negative, zeroed, or not integers",
    "bad-mask": "a loss mask of another length, or not of weights",
    "bad-scale": "fp8 scales that are zero, negative or not finite",
    "foreign-rows": "rows that are also saved under other tokens",
    "prefix-conflict": "rows unlike others' after the same tokens",
    "wrong-tokens": "tokens other than its row's in the dataset",
    "odd-shape": "layers or hidden size unlike the rest",
    "odd-dtype": "a dtype unlike the rest",
    "missing-file": "a gap in the numbering or a manifest, or a lock with no file",
    "wrong-layer": "a column holds another layer than it should",
    "wrong-rows": "rows unlike the model's own",
    "since": "written at or after the time given",
}


@dataclass(frozen=True, slots=True)
class Finding:
    path: str
    kind: str
    rows: RowRanges = NO_ROWS
    detail: str = ""
    numbers: tuple[int, int] | None = None
    """Of a run of missing files: the first, which `path` names, and the last."""
    certain: bool = True
    """Whether no healthy file could show this. Only then does --regenerate list the file."""


@dataclass(frozen=True)
class Unjudged:
    """Nothing says that it is damaged, and nothing that it is sound."""

    path: str
    reason: str


@dataclass(slots=True)
class Scanned:
    path: str
    findings: list[Finding] = field(default_factory=list)
    being_written: bool = False
    dtype: str | None = None
    row_shape: list[int] | None = None
    """[layers, hidden]."""
    layout: str = "safetensors"
    shows: Literal["states", "tokens", "nothing"] = "nothing"
    """What its contents show it to be. A file of tokens alone may be a dataset."""
    unjudged: str | None = None
    skipped: str | None = None
    tokens: int = 0
    tokens_digest: int | None = None
    zeroed_end: tuple[int, int] | None = None
    """If its only zero rows are a run of one token at one end: that token, and the run's length."""
    marks: bytes = b""
    """A few bytes for each row, by which it is compared with those of other files."""

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) or "."  # noqa: PTH120 (A million Paths take seconds.)

    def report(
        self, kind: str, detail: str = "", rows: RowRanges = NO_ROWS, certain: bool = True
    ) -> None:
        self.findings.append(Finding(self.path, kind, rows, detail, certain=certain))

    def at(self, path: str) -> "Scanned":
        """The same, for another spelling of its path."""
        findings = [replace(finding, path=path) for finding in self.findings]
        return replace(self, path=path, findings=findings)


@dataclass(frozen=True)
class Run:
    """Files that were held against each other, as one run of a generator made them."""

    folders: list[str]
    files: int
    row_shape: list[int]
    dtype: str


@dataclass
class Comparison:
    num_layers: int = 0
    files: int = 0
    columns: list[int | None] = field(default_factory=list)
    """The state that each column holds in most files. N + 1 is the one after the final norm."""
    findings: list[Finding] = field(default_factory=list)
    unjudged: list[Unjudged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sound: set[str] = field(default_factory=set)
    """The files all of whose rows are the model's."""

    def describe(self, state: int | None) -> str:
        if state is None:
            return "no state of this model"
        if state >= self.num_layers:
            side = "before" if state == self.num_layers else "after"
            return f"layer {self.num_layers}, {side} the final norm"
        return f"layer {state}"


@dataclass(frozen=True)
class Picture:
    """A file's rows, in bands, against its columns."""

    rows: int
    cells: list[list[float | str]]
    """By column and band: how long its vectors are, from 0 to 1, or "zero" or "nan"."""


@dataclass(frozen=True)
class Audit:
    paths: list[str]
    findings: list[Finding]
    being_written: list[str]
    quick: bool
    comparison: Comparison | None
    unjudged: list[Unjudged]
    skipped: dict[str, int]
    """By reason."""
    runs: list[Run]

    @property
    def files(self) -> int:
        return len(self.paths)

    @property
    def lists_every_gap(self) -> bool:
        """A run of missing files is spelled out only while they are few enough to be meant."""
        runs = (each.numbers for each in self.findings if each.numbers)
        return sum(last - first for first, last in runs) <= MOST_LISTED

    @property
    def in_doubt(self) -> set[str]:
        return {each.path for each in self.findings} - {f.path for f in self.findings if f.certain}

    @cached_property
    def to_regenerate(self) -> list[str]:
        paths = {finding.path for finding in self.findings if finding.certain}
        runs = [(Path(each.path), *each.numbers) for each in self.findings if each.numbers]
        if self.lists_every_gap:
            for path, first, last in runs:
                names = (path.name.replace(str(first), str(n)) for n in range(first, last + 1))
                paths.update(str(path.with_name(name)) for name in names)
        return sorted(paths)
