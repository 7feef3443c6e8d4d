"""What an audit can say about a file, and about a corpus."""

from dataclasses import dataclass, field, replace

KINDS = {
    "unreadable": "cannot be read as safetensors",
    "truncated": "shorter than its header says",
    "missing-key": "lacks hidden_states or token_ids",
    "bad-shape": "not [tokens, layers, hidden] floats",
    "row-count": "rows and token ids differ in number",
    "nan": "rows with NaN",
    "inf": "rows with infinity",
    "zero-rows": "rows that are zero, in all columns or some",
    "zero-layer": "a column that is all zero",
    "duplicate-columns": "two columns that are copies",
    "odd-shape": "layers or hidden size unlike the rest",
    "odd-dtype": "a dtype unlike the rest",
    "missing-file": "a gap in the hs_<row> numbering",
    "wrong-layer": "a column holds another layer than it should",
    "wrong-rows": "rows unlike the model's own",
}


@dataclass(frozen=True)
class Finding:
    path: str
    kind: str
    rows: list[int] = field(default_factory=list)
    detail: str = ""


@dataclass
class Scanned:
    path: str
    findings: list[Finding] = field(default_factory=list)
    being_written: bool = False
    dtype: str | None = None
    row_shape: list[int] | None = None
    """[layers, hidden]."""

    def report(self, kind: str, detail: str = "", rows: list[int] | None = None) -> None:
        self.findings.append(Finding(self.path, kind, rows or [], detail))

    def at(self, path: str) -> "Scanned":
        """The same, for another spelling of its path."""
        findings = [replace(finding, path=path) for finding in self.findings]
        return replace(self, path=path, findings=findings)


@dataclass
class Comparison:
    num_layers: int = 0
    files: int = 0
    columns: list[int | None] = field(default_factory=list)
    """The state that each column holds in most files. N + 1 is the one after the final norm."""
    findings: list[Finding] = field(default_factory=list)

    def describe(self, state: int | None) -> str:
        if state is None:
            return "no state of this model"
        if state >= self.num_layers:
            side = "before" if state == self.num_layers else "after"
            return f"layer {self.num_layers}, {side} the final norm"
        return f"layer {state}"


@dataclass(frozen=True)
class Audit:
    files: int
    findings: list[Finding]
    being_written: list[str]
    quick: bool
    comparison: Comparison | None

    @property
    def to_regenerate(self) -> list[str]:
        return sorted({finding.path for finding in self.findings})
