"""Lets an interrupted scan go on from where it was. Nothing is kept in the corpus."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

from ..formats.audit_results import Finding, Scanned
from ..system.journal import Journal
from .scan import ARRIVING

# Journals are filed under this, since the first release.
SCAN_RULES = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
_SECONDS_TO_GROW = 1
_RECENT_SECONDS = 60


def _identity(path: str) -> str:
    """Changes when the file is written again."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{Path(path).absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class ResumableScan:
    """The rows' marks go to `store`, beside the journal, as they would not fit in memory."""

    def __init__(self, journal: Journal, store: BinaryIO, paths: list[str]) -> None:
        self._journal, self._store = journal, store
        self._identities = {path: _identity(path) for path in paths}
        self._places: dict[str, tuple[int, int]] = {}
        self.done: dict[str, Scanned] = {}
        self.with_fewer_checks = 0
        for path, identity in self._identities.items():
            fields = dict(journal.done.get(identity) or {})
            findings = [Finding(**finding) for finding in fields.get("findings", ())]
            is_old = "place" not in fields
            # The first release took fp8, and what was past its limits, for a bad shape.
            if fields and not (is_old and any(each.kind == "bad-shape" for each in findings)):
                self.with_fewer_checks += is_old
                self._places[path] = fields.pop("place", (0, 0))
                self.done[path] = replace(Scanned(**fields), findings=findings).at(path)

    def marks_of(self, file: Scanned) -> bytes:
        size, start = self._places.get(file.path, (0, 0))
        return os.pread(self._store.fileno(), size, start)

    def finish(self, scan: Callable[[list[str]], Iterator[Scanned]]) -> Iterator[Scanned]:
        for scanned in scan([path for path in self._identities if path not in self.done]):
            place = self._places[scanned.path] = (
                len(scanned.marks),
                self._store.seek(0, os.SEEK_END),
            )
            self._store.write(scanned.marks)
            self._store.flush()
            scanned = self.done[scanned.path] = replace(scanned, marks=b"")
            is_unreadable = any(finding.kind == "unreadable" for finding in scanned.findings)
            if not (scanned.being_written or scanned.unjudged or is_unreadable):
                fields = asdict(scanned) | {"place": place}
                del fields["marks"]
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
