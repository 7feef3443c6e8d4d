"""Marks a finding as uncertain when other files suggest that the writing tool does it on purpose.

Such a finding is "in doubt": it is still reported, but --regenerate does not list the file for it.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ..formats.audit_results import Finding, Scanned
from .grouping import group_by
from .runs import Files, format_of


def _possible_convention(file: Scanned, finding: Finding) -> Hashable:
    """Return a grouping key if a tool could cause this finding on purpose, and otherwise None.

    That holds for two identical saved layers, for partly zero vectors in most rows, and for a row
    count that is off by one. Findings with the same key would have the same explanation.
    """
    if finding.kind == "duplicate-columns":  # The same layer id may have been requested twice.
        return finding.kind, finding.detail
    if finding.kind == "partly-zero" and 2 * len(finding.rows) > file.tokens:
        return finding.kind  # The hidden size may be padded, or the values sparse.
    if finding.kind == "row-count" and len(finding.rows) == 1:
        return finding.kind  # The rows may be shifted against the tokens, for EAGLE training.
    return None


def _mark_in_doubt(file: Scanned, finding: Finding, why: str) -> None:
    """Mark `finding` of `file` as not proving damage, and append `why` to its detail text."""
    detail = "; ".join(filter(None, [finding.detail, why]))
    file.findings[file.findings.index(finding)] = replace(finding, detail=detail, certain=False)


def doubt_shared_conventions(run: Files) -> None:
    """Set `certain=False`, in place, on findings that the writing tool may cause on purpose.

    `run` is the files of one generation job. The findings concerned are two identical saved layers,
    partly zero vectors in most rows, and a row count that is off by one. Such a finding stays
    certain only if it occurs once among several files of the same dtype and shape, because a tool's
    convention would affect the other files too.
    """
    for (_, row_shape), files in group_by(run, format_of).items():
        found = [
            (file, finding, convention)
            for file in files
            for finding in file.findings
            if finding.certain and (convention := _possible_convention(file, finding))
        ]
        counts = Counter(convention for *_, convention in found)
        columns = row_shape[0]
        # If the last layer is among the requested ids, Model-Optimizer saves it a second time as
        # the final state.
        last_twice = ("duplicate-columns", f"columns {columns - 2} and {columns - 1}")
        for file, finding, convention in found:
            is_expected = file.layout == "modelopt" and convention == last_twice
            if is_expected or counts[convention] >= min(len(files), 2):
                _mark_in_doubt(file, finding, "the tool that wrote the file may do this on purpose")


def doubt_single_padding_rows(scanned: Files) -> None:
    """Set `certain=False` on the finding for a zero first or last row, if the row may be padding.

    One row does not look like padding by itself. It may be padding if another file starts or ends
    with several zero rows of the same token.
    """
    ends = [(file, *file.zeroed_end) for file in scanned if file.zeroed_end]
    padding_tokens = {token for _, token, length in ends if length > 1}
    for file, token, _ in ends:
        for finding in file.findings:
            if finding.kind == "zero-rows" and finding.certain and token in padding_tokens:
                _mark_in_doubt(
                    file,
                    finding,
                    "the row may be padding, as other files are padded with its token",
                )
