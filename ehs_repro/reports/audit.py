"""What an audit found, for the terminal and as JSON."""

import json
from collections import defaultdict
from dataclasses import asdict

from rich.console import Console

from ..audits import KINDS, Audit
from ..results import describe_rows
from .documents import SCHEMA
from .terminal import print_table, say

_EXAMPLES = 3


def _limits(audit: Audit) -> str:
    if compared := audit.comparison:
        rest = audit.files - compared.files
        return (
            f"{compared.files} files were recomputed" + f", and {rest} were not" * bool(rest) + "."
        )
    unread = "--quick read no values, so NaN and zeros were not looked for. " * audit.quick
    return unread + (
        "Without --model, a scan cannot prove that rows belong to their tokens or columns "
        "to their layers: shifted, swapped and wrong-layer rows look healthy."
    )


def print_audit(console: Console, audit: Audit) -> None:
    by_kind = defaultdict(list)
    for finding in audit.findings:
        by_kind[finding.kind].append(finding)
    if by_kind:
        rows = [(k, str(len({f.path for f in found})), KINDS[k]) for k, found in by_kind.items()]
        print_table(console, ("kind", "files", "meaning"), rows)
        console.print()
    for kind, found in by_kind.items():
        for finding in found[:_EXAMPLES]:
            parts = [kind, finding.rows and describe_rows(finding.rows), finding.detail]
            say(console, f"{finding.path}: {', '.join(str(part) for part in parts if part)}")
        if len(found) > _EXAMPLES:
            say(
                console,
                f"and {len(found) - _EXAMPLES} more of {kind}; --json lists them all",
                "dim",
            )
    if compared := audit.comparison:
        for column, state in enumerate(compared.columns):
            say(console, f"Column {column} holds {compared.describe(state)}.")
    writing = f", {len(audit.being_written)} being written" * bool(audit.being_written)
    say(console, f"{audit.files} files, {len(audit.to_regenerate)} to regenerate{writing}.", "bold")
    say(console, _limits(audit))


def as_json(audit: Audit) -> str:
    report = {
        "schema": SCHEMA,
        "files": audit.files,
        "findings": [asdict(finding) for finding in audit.findings],
        "being_written": audit.being_written,
    }
    if compared := audit.comparison:
        report["recomputed"] = compared.files
        report["columns"] = [
            {
                "layer": state and min(state, compared.num_layers),
                "after_norm": state == compared.num_layers + 1,
            }
            for state in compared.columns
        ]
    return json.dumps(report) + "\n"
