"""Formats an audit's results for the terminal and as JSON."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from rich.console import Console

from ..formats.audit_results import KINDS, Audit, Finding, Run
from ..reports.documents import SCHEMA
from ..reports.terminal import print_table, say
from ..results import counted, describe_rows
from .grouping import group_by

_EXAMPLES, _MAX_RUNS = 3, 8
_FINDING_KEYS = ("path", "kind", "rows", "detail", "numbers", "certain")


def _limits(audit: Audit) -> str:
    """Return the report's last line: how many files were recomputed, or what was not checked."""
    if compared := audit.comparison:
        rest = audit.files - compared.files
        return (
            f"{compared.files} files were recomputed with the model"
            + (f", and {rest} were not" if rest else "")
            + "."
        )
    unread = (
        "--quick skipped the checks for NaN, zeros and other bad values. " if audit.quick else ""
    )
    return unread + (
        "Without --model, a scan cannot prove that the states belong to the right tokens and "
        "layers. It finds a misplaced row only if that row conflicts with another saved row."
    )


def describe(finding: Finding) -> str:
    """Return a finding's kind, rows and detail as one line, without the path."""
    parts = [finding.kind, describe_rows(finding.rows) if finding.rows else "", finding.detail]
    return ", ".join(filter(None, parts)) + ("" if finding.certain else " (in doubt)")


def _count_files(findings: list[Finding]) -> int:
    """Return how many files the findings cover. One finding can cover a range of missing files."""
    gaps = (each.numbers for each in findings if each.numbers)
    return len({each.path for each in findings}) + sum(last - first for first, last in gaps)


def _describe_run(run: Run) -> str:
    first, *others = run.folders
    where = f"{first} and {counted(len(others), 'more folder')}" if others else first
    return f"{counted(run.files, 'file')} of {run.dtype} {run.row_shape} in {where}"


def _grouping(runs: list[Run]) -> list[str]:
    """Return the report lines that say which files seem to come from the same generation job."""
    if len(runs) < 2:
        return [f"Compared as one generation run: {_describe_run(run)}." for run in runs]
    lines = [f"  {_describe_run(run)}" for run in runs[:_MAX_RUNS]]
    more = (
        [f"  and {len(runs) - _MAX_RUNS} more; --json lists them all"] if runs[_MAX_RUNS:] else []
    )
    return [
        f"Compared as {len(runs)} runs, which seem to come from separate generation jobs:",
        *lines,
        *more,
    ]


def closing_lines(audit: Audit) -> list[str]:
    """Return the summary that ends the terminal report and opens the HTML report."""
    counts = {
        "in doubt": len(audit.in_doubt),
        "being written": len(audit.being_written),
        "not judged": len(audit.unjudged),
    }
    others = "".join(f", {count} {name}" for name, count in counts.items() if count)
    certain = [each for each in audit.findings if each.certain]
    lines = [f"{audit.files} files, {_count_files(certain)} to regenerate{others}."]
    if audit.in_doubt:
        lines.append(
            "A file is in doubt if a healthy file could look the same. "
            "--regenerate does not list such files."
        )
    lines += [*(audit.comparison.notes if audit.comparison else ()), *_grouping(audit.runs)]
    if audit.skipped:
        reasons = "; ".join(f"{count} ({reason})" for reason, count in audit.skipped.items())
        lines.append(f"Skipped: {reasons}.")
    return [*lines, _limits(audit)]


def _print_examples(console: Console, lines: Iterable[str], count: int, what: str) -> None:
    """Print the first few of `count` lines, and how many more there are."""
    for line in itertools.islice(lines, _EXAMPLES):
        say(console, line.replace("\n", "\\n"))
    if count > _EXAMPLES:
        say(console, f"and {count - _EXAMPLES} more {what}; --json lists them all", "dim")


def print_audit(console: Console, audit: Audit) -> None:
    if groups := group_by(audit.findings, lambda each: each.kind):
        rows = [(kind, str(_count_files(found)), KINDS[kind]) for kind, found in groups.items()]
        print_table(console, ("kind", "files", "meaning"), rows)
        console.print()
    for kind, found in groups.items():
        lines = (f"{each.path}: {describe(each)}" for each in found)
        _print_examples(console, lines, len(found), f"{kind} findings")
    lines = (f"{each.path}: not judged, because {each.reason}" for each in audit.unjudged)
    _print_examples(console, lines, len(audit.unjudged), "not judged")
    if compared := audit.comparison:
        for column, state in enumerate(compared.columns):
            say(console, f"Column {column} holds {compared.describe(state)}.")
    for number, line in enumerate(closing_lines(audit)):
        say(console, line, "" if number else "bold")


def as_json(audit: Audit) -> Iterator[str]:
    """Yield the JSON report in pieces, because listing every faulty row can take gigabytes."""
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
