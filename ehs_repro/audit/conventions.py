"""Puts a finding in doubt where other files suggest that a tool saves its files that way."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ..formats.audit_results import Finding, Scanned
from .runs import Files, form_of, grouped


def _possible_convention(file: Scanned, finding: Finding) -> Hashable:
    """Return a key for the convention that would explain the finding, or None if none would."""
    if finding.kind == "duplicate-columns":  # The same layer id was asked for twice.
        return finding.kind, finding.detail
    if finding.kind == "partly-zero" and 2 * len(finding.rows) > file.tokens:
        return finding.kind  # The hidden size is padded, or the values are sparse.
    if finding.kind == "row-count" and len(finding.rows) == 1:
        return finding.kind  # The rows are shifted against the tokens, as EAGLE trains.
    return None


def _doubt(file: Scanned, finding: Finding, why: str) -> None:
    detail = "; ".join(filter(None, [finding.detail, why]))
    file.findings[file.findings.index(finding)] = replace(finding, detail=detail, certain=False)


def doubt_shared_conventions(run: Files) -> None:
    """Doubt a finding that a convention explains, unless it is in one file and others lack it."""
    for files in grouped(run, form_of):
        found = [
            (file, finding, convention)
            for file in files
            for finding in file.findings
            if finding.certain and (convention := _possible_convention(file, finding))
        ]
        counts = Counter(convention for *_, convention in found)
        columns = form_of(files[0])[1][0]
        # Model-Optimizer saves the last layer again as the final state, if it is among the ids.
        last_twice = ("duplicate-columns", f"columns {columns - 2} and {columns - 1}")
        for file, finding, convention in found:
            is_expected = file.layout == "modelopt" and convention == last_twice
            if is_expected or counts[convention] >= min(len(files), 2):
                _doubt(file, finding, "its tool may save its files that way")


def doubt_single_padding_rows(scanned: Files) -> None:
    """Doubt one zero row at a file's end if other files are padded with that row's token."""
    ends = [(file, *file.zeroed_end) for file in scanned if file.zeroed_end]
    padding_tokens = {token for _, token, length in ends if length > 1}
    for file, token, _ in ends:
        for finding in file.findings:
            if finding.kind == "zero-rows" and finding.certain and token in padding_tokens:
                _doubt(file, finding, "other files are padded with that token")
