"""What shows only when the files of a corpus are held against each other, with no model."""

from collections.abc import Callable
from typing import Any

from ..formats.audit_results import Finding, Scanned
from . import conventions, runs
from .foreign import foreign_rows
from .joins import Join
from .numbering import Numbering
from .prefixes import prefix_conflicts


def compare_files(
    scanned: list[Scanned],
    numberings: list[Numbering],
    marks_of: Callable[[Scanned], Any],
    join: Join,
) -> tuple[list[runs.Files], list[Finding]]:
    """The files of each run, and the findings between them."""
    settled: list[runs.Files] = []
    findings: list[Finding] = []
    waiting = runs.by_names(scanned, numberings)
    while waiting:
        files = waiting.pop(0)
        conflicts = [
            finding
            for alike in runs.grouped(files, runs.form_of)
            for finding in prefix_conflicts(alike, marks_of, join)
        ]
        if len(parts := runs.without_other_runs(files, conflicts)) > 1:
            waiting[:0] = parts
            continue
        conventions.doubt_shared_conventions(files)
        settled.append(files)
        findings += [*runs.oddities(files), *conflicts]
    conventions.doubt_single_padding_rows(scanned)
    own = (finding for file in scanned for finding in file.findings)
    listed = {finding.path for finding in (*own, *findings) if finding.certain}
    outvoted = {finding.path for finding in findings if finding.kind == "prefix-conflict"}
    # Whichever run made them, two rows with different tokens do not have the same values.
    return settled, [*findings, *foreign_rows(scanned, marks_of, join, listed, outvoted)]
