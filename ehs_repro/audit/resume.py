"""Lets an interrupted scan go on from where it was. Nothing is kept in the corpus."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowRanges
from ..saved_files import fingerprints
from ..saved_files.scan import ARRIVING
from ..system.journal import Journal

# Journals are filed under this, since the first release.
JOURNAL_NAME = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
_RULES = 3
"""Raised whenever a scan sees more, or marks rows differently. Older entries have none."""
# Older rules gave these to sound files too. Where they are true, reading it again finds them.
_ONCE_TOO_EAGER = ("bad-shape", "missing-key", "unreadable", "truncated")
_SECONDS_TO_GROW = 1
_RECENT_SECONDS = 60


def _identity(path: str) -> str:
    """Changes when the file is written again."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{Path(path).absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _saved_fields(scanned: Scanned) -> dict[str, Any]:
    fields = asdict(scanned)
    del fields["marks"]
    for saved, finding in zip(fields["findings"], scanned.findings, strict=True):
        del saved["rows"]
        saved["row_ranges"] = finding.rows.bounds
    return fields


def _finding(path: str, saved: dict[str, Any]) -> Finding:
    """Entries of rules 1 and 2 list every row, and later ones list ranges."""
    ranges = saved.pop("row_ranges", None)
    rows = RowRanges.from_rows(saved["rows"]) if ranges is None else RowRanges.from_bounds(ranges)
    saved.update(path=path, rows=rows)
    return Finding(**saved)


class ResumableScan:
    """The rows' marks go to `store`, beside the journal, as they would not fit in memory."""

    def __init__(self, journal: Journal, store: BinaryIO, paths: list[str]) -> None:
        self._journal, self._store = journal, store
        self._identities = {path: _identity(path) for path in paths}
        self._places: dict[str, tuple[int, int]] = {}
        self.done: dict[str, Scanned] = {}
        self._found_earlier: dict[str, list[Finding]] = {}
        for path, identity in self._identities.items():
            fields = journal.done.pop(identity, None) or {}
            findings = [_finding(path, each) for each in fields.get("findings", ())]
            if fields.pop("rules", None) == _RULES:
                self._places[path] = fields.pop("place")
                self.done[path] = replace(Scanned(**fields), path=path, findings=findings)
            elif fields:
                # Reading the file again decides what is certain by today's rules.
                kept = (each for each in findings if each.kind not in _ONCE_TOO_EAGER)
                self._found_earlier[path] = [replace(each, certain=False) for each in kept]

    @property
    def by_older_rules(self) -> int:
        """How many files are read again for that reason."""
        return len(self._found_earlier)

    def marks_of(self, file: Scanned) -> Any:
        size, start = self._places[file.path] if file.tokens else (0, 0)
        return fingerprints.parsed(os.pread(self._store.fileno(), size, start), file.tokens)

    def finish(self, scan: Callable[[list[str]], Iterator[Scanned]]) -> Iterator[Scanned]:
        for scanned in scan([path for path in self._identities if path not in self.done]):
            found_again = {finding.kind for finding in scanned.findings}
            earlier = self._found_earlier.get(scanned.path, []) if scanned.row_shape else []
            scanned.findings += [each for each in earlier if each.kind not in found_again]
            place = self._places[scanned.path] = (
                len(scanned.marks),
                self._store.seek(0, os.SEEK_END),
            )
            self._store.write(scanned.marks)
            self._store.flush()
            scanned = self.done[scanned.path] = replace(scanned, marks=b"")
            is_unreadable = any(finding.kind == "unreadable" for finding in scanned.findings)
            if not (scanned.being_written or scanned.unjudged or is_unreadable):
                fields = _saved_fields(scanned) | {"place": place, "rules": _RULES}
                self._journal.record(self._identities[scanned.path], fields)
            yield scanned
        self._set_aside_what_changes()

    def _set_aside_what_changes(self) -> None:
        """A file that another machine is copying in shows it only by growing."""
        damaged = [path for path, file in self.done.items() if file.findings]
        short = [
            p
            for p in damaged
            if self.done[p].findings[0].kind == "truncated" and self._identities[p]
        ]
        written = (int(self._identities[path].rpartition(" ")[2]) / 1e9 for path in short)
        if any(time.time() - moment < _RECENT_SECONDS for moment in written):
            time.sleep(_SECONDS_TO_GROW)
        for path in damaged:
            if _identity(path) != self._identities[path]:
                self.done[path] = Scanned(path, unjudged=ARRIVING)
