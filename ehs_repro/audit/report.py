"""What an audit found, for the terminal and as JSON."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from rich.console import Console

from ..formats.audit_results import KINDS, Audit, Finding, Run
from ..reports.documents import SCHEMA
from ..reports.terminal import print_table, say
from ..results import counted, describe_rows

_EXAMPLES, _MOST_RUNS = 3, 8
_FINDING_KEYS = ("path", "kind", "rows", "detail", "numbers", "certain")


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
    return ", ".join(filter(None, parts)) + ("" if finding.certain else " (in doubt)")


def _count(findings: list[Finding]) -> int:
    runs = (each.numbers for each in findings if each.numbers)
    return len({each.path for each in findings}) + sum(last - first for first, last in runs)


def _described(run: Run) -> str:
    first, *others = run.folders
    where = f"{first} and {counted(len(others), 'folder')} with its numbering" if others else first
    return f"{counted(run.files, 'file')} of {run.dtype} {run.row_shape} in {where}"


def _grouping(runs: list[Run]) -> list[str]:
    if len(runs) < 2:
        return [f"Compared as one run: {_described(run)}." for run in runs]
    lines = [f"  {_described(run)}" for run in runs[:_MOST_RUNS]]
    more = (
        [f"  and {len(runs) - _MOST_RUNS} more; --json lists them all"] if runs[_MOST_RUNS:] else []
    )
    return [f"Compared as {len(runs)} runs, each by itself:", *lines, *more]


def closing_lines(audit: Audit) -> list[str]:
    counts = {"in doubt": len(audit.in_doubt)}
    counts |= {"being written": len(audit.being_written), "not judged": len(audit.unjudged)}
    others = "".join(f", {count} {name}" for name, count in counts.items() if count)
    certain = [each for each in audit.findings if each.certain]
    lines = [f"{audit.files} files, {_count(certain)} to regenerate{others}."]
    if audit.in_doubt:
        lines.append("A file in doubt may be sound, so --regenerate leaves it out.")
    lines += [*(audit.comparison.notes if audit.comparison else ()), *_grouping(audit.runs)]
    if audit.skipped:
        reasons = "; ".join(f"{count} ({reason})" for reason, count in audit.skipped.items())
        lines.append(f"Skipped: {reasons}.")
    return [*lines, _limits(audit)]


def _print_some(console: Console, lines: Iterable[str], count: int, what: str) -> None:
    for line in itertools.islice(lines, _EXAMPLES):
        say(console, line.replace("\n", "\\n"))
    if count > _EXAMPLES:
        say(console, f"and {count - _EXAMPLES} more {what}; --json lists them all", "dim")


def print_audit(console: Console, audit: Audit) -> None:
    if groups := by_kind(audit):
        rows = [(kind, str(_count(found)), KINDS[kind]) for kind, found in groups.items()]
        print_table(console, ("kind", "files", "meaning"), rows)
        console.print()
    for kind, found in groups.items():
        lines = (f"{each.path}: {describe(each)}" for each in found)
        _print_some(console, lines, len(found), f"of {kind}")
    lines = (f"{each.path}: not judged, as {each.reason}" for each in audit.unjudged)
    _print_some(console, lines, len(audit.unjudged), "not judged")
    if compared := audit.comparison:
        for column, state in enumerate(compared.columns):
            say(console, f"Column {column} holds {compared.describe(state)}.")
    for number, line in enumerate(closing_lines(audit)):
        say(console, line, "" if number else "bold")


def as_json(audit: Audit) -> Iterator[str]:
    """Yield the report in pieces, since spelling out every row of every finding takes gigabytes."""
    report: dict[str, object] = {
        "being_written": audit.being_written,
        "unjudged": [asdict(each) for each in audit.unjudged],
        "skipped": audit.skipped,
        "runs": [asdict(run) for run in audit.runs],
    }
    if compared := audit.comparison:
        report["notes"] = compared.notes
        report["recomputed"] = compared.files
        report["columns"] = [
            {
                "layer": state and min(state, compared.num_layers),
                "after_norm": state == compared.num_layers + 1,
            }
            for state in compared.columns
        ]
    yield f'{{"schema": {SCHEMA}, "files": {audit.files}, "findings": ['
    for number, finding in enumerate(audit.findings):
        entry = {name: getattr(finding, name) for name in _FINDING_KEYS}
        yield (", " if number else "") + json.dumps(entry, default=list)
    yield f"], {json.dumps(report)[1:]}\n"
