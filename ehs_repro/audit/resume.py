"""Saves a scan's progress in the cache folder, so that an interrupted scan can resume.

Nothing is written to the audited folders. Later releases read the saved entries, so their field
names must not change.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from ..formats.audit_results import Finding, Scanned
from ..formats.row_ranges import RowRanges
from ..saved_files import fingerprints
from ..saved_files.scan import STILL_BEING_WRITTEN
from ..system.journal import Journal

# This value is hashed into the journal's file name. Changing it would lose the interrupted scans of
# earlier releases.
JOURNAL_NAME = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
_CHECKS_VERSION = 3
"""The version of the scan's checks, which is saved in each journal entry as `rules`.

Increase it whenever a check is added or the row fingerprints change. The oldest entries have no
version.
"""
# Older versions reported these kinds for healthy files too, so they are dropped from old entries.
# If the damage is real, reading the file again finds it.
_UNRELIABLE_IN_OLD_VERSIONS = ("bad-shape", "missing-key", "unreadable", "truncated")
_SECONDS_TO_GROW = 1
_RECENT_SECONDS = 60


def _journal_key(path: str) -> str:
    """Return the file's journal key, which changes if the file is modified, or "" if stat fails."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{Path(path).absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _saved_fields(scanned: Scanned) -> dict[str, Any]:
    """Return a scan result as a journal entry, without its fingerprints and with rows as ranges."""
    fields = asdict(scanned)
    del fields["fingerprints"]
    for saved, finding in zip(fields["findings"], scanned.findings, strict=True):
        del saved["rows"]
        saved["row_ranges"] = finding.rows.bounds
    return fields


def _finding(path: str, saved: dict[str, Any]) -> Finding:
    """Rebuild a finding from a journal entry. Versions before 3 list rows instead of ranges."""
    ranges = saved.pop("row_ranges", None)
    rows = RowRanges.from_rows(saved["rows"]) if ranges is None else RowRanges.from_bounds(ranges)
    saved.update(path=path, rows=rows)
    return Finding(**saved)


class ResumableScan:
    """A scan that records each file's result in a journal, and reuses the results already there.

    `done` holds the results so far, by path. The row fingerprints would not all fit in memory, so
    they are appended to the file `store`, and read back when they are needed.
    """

    def __init__(self, journal: Journal, store: BinaryIO, paths: list[str]) -> None:
        self._journal, self._store = journal, store
        self._journal_keys = {path: _journal_key(path) for path in paths}
        self._places: dict[str, tuple[int, int]] = {}
        self.done: dict[str, Scanned] = {}
        self._found_earlier: dict[str, list[Finding]] = {}
        for path, key in self._journal_keys.items():
            fields = journal.done.pop(key, None) or {}
            findings = [_finding(path, each) for each in fields.get("findings", ())]
            if fields.pop("rules", None) == _CHECKS_VERSION:
                self._places[path] = fields.pop("place")
                self.done[path] = replace(Scanned(**fields), path=path, findings=findings)
            elif fields:
                # Findings of an older version are kept as in doubt. The file is read again, and the
                # current checks decide which findings are certain.
                kept = (each for each in findings if each.kind not in _UNRELIABLE_IN_OLD_VERSIONS)
                self._found_earlier[path] = [replace(each, certain=False) for each in kept]

    @property
    def outdated_files(self) -> int:
        """The number of files to read again because an older version of the checks scanned them."""
        return len(self._found_earlier)

    def fingerprints_of(self, file: Scanned) -> Any:
        """Read a file's row fingerprints back from the store."""
        size, start = self._places[file.path] if file.tokens else (0, 0)
        return fingerprints.from_bytes(os.pread(self._store.fileno(), size, start), file.tokens)

    def finish(self, scan: Callable[[list[str]], Iterator[Scanned]]) -> Iterator[Scanned]:
        """Scan the remaining files with `scan`, and record and yield each result.

        A file that is being written, unreadable or not judged is left out of the journal, so a
        resumed scan tries it again.
        """
        for scanned in scan([path for path in self._journal_keys if path not in self.done]):
            found_again = {finding.kind for finding in scanned.findings}
            earlier = self._found_earlier.get(scanned.path, []) if scanned.row_shape else []
            scanned.findings += [each for each in earlier if each.kind not in found_again]
            place = self._places[scanned.path] = (
                len(scanned.fingerprints),
                self._store.seek(0, os.SEEK_END),
            )
            self._store.write(scanned.fingerprints)
            self._store.flush()
            scanned = self.done[scanned.path] = replace(scanned, fingerprints=b"")
            is_unreadable = any(finding.kind == "unreadable" for finding in scanned.findings)
            if not (scanned.being_written or scanned.unjudged or is_unreadable):
                fields = _saved_fields(scanned) | {"place": place, "rules": _CHECKS_VERSION}
                self._journal.record(self._journal_keys[scanned.path], fields)
            yield scanned
        self._exclude_changed_files()

    def _exclude_changed_files(self) -> None:
        """Report a damaged file as not judged if it has changed since the scan started.

        When another machine is copying a file in, the file's growth is the only sign of that. So if
        a truncated file was modified recently, wait briefly to see whether it grows.
        """
        damaged = [path for path, file in self.done.items() if file.findings]
        short = [
            p
            for p in damaged
            if self.done[p].findings[0].kind == "truncated" and self._journal_keys[p]
        ]
        written = (int(self._journal_keys[path].rpartition(" ")[2]) / 1e9 for path in short)
        if any(time.time() - moment < _RECENT_SECONDS for moment in written):
            time.sleep(_SECONDS_TO_GROW)
        for path in damaged:
            if _journal_key(path) != self._journal_keys[path]:
                self.done[path] = Scanned(path, unjudged=STILL_BEING_WRITTEN)
