"""Finds the damage that shows only when files are compared with each other. No model is needed."""

from collections.abc import Callable
from typing import Any

from ..formats.audit_results import Finding, Scanned
from . import conventions, runs
from .foreign import foreign_rows
from .grouping import group_by
from .joins import Join
from .numbering import Numbering
from .prefixes import prefix_conflicts


def compare_files(
    scanned: list[Scanned],
    numberings: list[Numbering],
    fingerprints_of: Callable[[Scanned], Any],
    join: Join,
) -> tuple[list[runs.Files], list[Finding]]:
    """Group the files by the generation job that wrote them, and compare them with each other.

    Return the files of each job, and findings of three kinds: an unusual dtype or shape, hidden
    states that differ between files although the token prefix is the same, and one vector saved for
    different tokens. This also sets `certain=False` on a file's own findings where other files
    suggest that the writing tool causes them on purpose.

    `numberings` holds the sequences of numbered file names, which can link several folders into one
    job. `fingerprints_of` loads a file's row hashes, and `join` groups those hashes on disk.
    """
    final_runs: list[runs.Files] = []
    findings: list[Finding] = []
    candidate_runs = runs.group_by_path(scanned, numberings)
    while candidate_runs:
        files = candidate_runs.pop(0)
        conflicts = [
            finding
            for same_format in group_by(files, runs.format_of).values()
            for finding in prefix_conflicts(same_format, fingerprints_of, join)
        ]
        if len(parts := runs.split_off_other_runs(files, conflicts)) > 1:
            candidate_runs[:0] = parts
            continue
        conventions.doubt_shared_conventions(files)
        final_runs.append(files)
        findings += [*runs.unusual_formats(files), *conflicts]
    conventions.doubt_single_padding_rows(scanned)
    own = (finding for file in scanned for finding in file.findings)
    damaged = {finding.path for finding in (*own, *findings) if finding.certain}
    outvoted = {finding.path for finding in findings if finding.kind == "prefix-conflict"}
    # Foreign rows are searched for across all runs, because rows of different tokens should never
    # have the same values, whichever runs made them.
    return final_runs, [*findings, *foreign_rows(scanned, fingerprints_of, join, damaged, outvoted)]
