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
_CHECKS_VERSION = 4
"""The version of the scan's checks, which is saved with each file's result under the key `rules`.

Increase it whenever a check is added or the row fingerprints change. The oldest saved results have
no version.
"""
# Older versions reported these kinds for healthy files too, so they are dropped from old entries.
# If the damage is real, reading the file again finds it.
_UNRELIABLE_IN_OLD_VERSIONS = ("bad-shape", "missing-key", "unreadable", "truncated")
_SECONDS_TO_GROW = 1
_RECENT_SECONDS = 60


def _journal_key(path: str) -> str:
    """Return the key under which a file's scan result is saved: its path, size, mtime and ctime.

    A modified file thus gets a new key. Return "" if `stat` fails.
    """
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{Path(path).absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _saved_fields(scanned: Scanned) -> dict[str, Any]:
    """Return a scan result as a dictionary to save for resuming.

    The row hashes (`fingerprints`) are left out, and each finding's rows are stored as ranges.
    """
    fields = asdict(scanned)
    del fields["fingerprints"]
    for saved, finding in zip(fields["findings"], scanned.findings, strict=True):
        del saved["rows"]
        saved["row_ranges"] = finding.rows.bounds
    return fields


def _finding(path: str, saved: dict[str, Any]) -> Finding:
    """Rebuild a finding from the dictionary that an interrupted scan saved.

    Entries from before `_CHECKS_VERSION` 3 list single rows instead of ranges.
    """
    ranges = saved.pop("row_ranges", None)
    rows = RowRanges.from_rows(saved["rows"]) if ranges is None else RowRanges.from_bounds(ranges)
    saved.update(path=path, rows=rows)
    return Finding(**saved)


class ResumableScan:
    """A scan that saves each file's result in `journal`, and reuses those of an interrupted scan.

    `done` holds the results so far, by path. The per-row hashes (`fingerprints`) would not all fit
    in memory, so they are appended to the file `store`, and read back when they are needed.
    """

    def __init__(self, journal: Journal, store: BinaryIO, paths: list[str]) -> None:
        self._journal, self._store = journal, store
        self._journal_keys = {path: _journal_key(path) for path in paths}
        self._places: dict[str, tuple[int, int]] = {}
        self.done: dict[str, Scanned] = {}
        self.found_earlier: dict[str, list[Finding]] = {}
        """The findings of an older version of the checks, by path. These files are read again."""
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
                self.found_earlier[path] = [replace(each, certain=False) for each in kept]

    def fingerprints_of(self, file: Scanned) -> Any:
        """Return the per-row hashes of the audited `file`, read back from the scan's cache file."""
        size, start = self._places[file.path] if file.tokens else (0, 0)
        return fingerprints.from_bytes(os.pread(self._store.fileno(), size, start), file.tokens)

    def finish(self, scan: Callable[[list[str]], Iterator[Scanned]]) -> Iterator[Scanned]:
        """Scan the remaining files with `scan`, and save and yield each result.

        The result is not saved for a file that is being written, is unreadable or could not be
        checked, so a resumed scan tries that file again.
        """
        for scanned in scan([path for path in self._journal_keys if path not in self.done]):
            found_again = {finding.kind for finding in scanned.findings}
            earlier = self.found_earlier.get(scanned.path, []) if scanned.row_shape else []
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
        """Mark each file that has findings but changed during the scan as still being written.

        Its findings are dropped. When another machine is copying a file in, the file's growth is
        the only sign of the copy. So if a truncated file was modified recently, wait briefly to see
        whether it grows.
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
