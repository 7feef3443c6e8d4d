"""What an audit found, for the terminal and as JSON."""

import json
from collections import defaultdict
from dataclasses import asdict

from rich.console import Console

from ..formats.audit_results import KINDS, Audit, Finding
from ..results import describe_rows
from .documents import SCHEMA
from .terminal import print_table, say

_EXAMPLES = 3


def _limits(audit: Audit) -> str:
    if compared := audit.comparison:
        rest = audit.files - compared.files
        return (
            f"{compared.files} files were recomputed"
            + (f", and {rest} were not" if rest else "")
            + "."
        )
    unread = "--quick read no values, so NaN and zeros were not looked for. " if audit.quick else ""
    return unread + (
        "Without --model, a scan cannot prove that rows belong to their tokens or columns "
        "to their layers. It sees a misplaced row only if another row gives it away."
    )


def by_kind(audit: Audit) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for finding in audit.findings:
        groups[finding.kind].append(finding)
    return groups


def describe(finding: Finding) -> str:
    parts = [finding.kind, describe_rows(finding.rows) if finding.rows else "", finding.detail]
    return ", ".join(filter(None, parts))


def _count(findings: list[Finding]) -> int:
    runs = (each.numbers for each in findings if each.numbers)
    return len({each.path for each in findings}) + sum(last - first for first, last in runs)


def closing_lines(audit: Audit) -> list[str]:
    counts = {"being written": len(audit.being_written), "not judged": len(audit.unjudged)}
    others = "".join(f", {count} {name}" for name, count in counts.items() if count)
    lines = [f"{audit.files} files, {_count(audit.findings)} to regenerate{others}."]
    if audit.skipped:
        reasons = "; ".join(f"{count} ({reason})" for reason, count in audit.skipped.items())
        lines.append(f"Skipped: {reasons}.")
    return [*lines, *audit.notes, _limits(audit)]


def _print_some(console: Console, lines: list[str], what: str) -> None:
    for line in lines[:_EXAMPLES]:
        say(console, line.replace("\n", "\\n"))
    if len(lines) > _EXAMPLES:
        say(console, f"and {len(lines) - _EXAMPLES} more {what}; --json lists them all", "dim")


def print_audit(console: Console, audit: Audit) -> None:
    if groups := by_kind(audit):
        rows = [(kind, str(_count(found)), KINDS[kind]) for kind, found in groups.items()]
        print_table(console, ("kind", "files", "meaning"), rows)
        console.print()
    for kind, found in groups.items():
        _print_some(console, [f"{each.path}: {describe(each)}" for each in found], f"of {kind}")
    _print_some(
        console,
        [f"{each.path}: not judged, as {each.reason}" for each in audit.unjudged],
        "not judged",
    )
    if compared := audit.comparison:
        for column, state in enumerate(compared.columns):
            say(console, f"Column {column} holds {compared.describe(state)}.")
    for number, line in enumerate(closing_lines(audit)):
        say(console, line, "" if number else "bold")


def as_json(audit: Audit) -> str:
    report = {
        "schema": SCHEMA,
        "files": audit.files,
        "findings": [vars(finding) for finding in audit.findings],
        "being_written": audit.being_written,
        "unjudged": [asdict(each) for each in audit.unjudged],
        "skipped": audit.skipped,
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
