"""Lets an interrupted scan go on from where it was. Nothing is kept in the corpus."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from ..audits import Finding, Scanned
from ..system.journal import Journal

# Journals are filed under this. Change it only when a scan can find what it used to miss.
SCAN_RULES = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"


def _identity(path: str) -> str:
    """Changes when the file is written again."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{Path(path).absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class ResumableScan:
    def __init__(self, journal: Journal, paths: list[str]) -> None:
        self._journal = journal
        self._identities = {path: _identity(path) for path in paths}
        self.done: dict[str, Scanned] = {}
        for path, identity in self._identities.items():
            if fields := journal.done.get(identity):
                findings = [Finding(**finding) for finding in fields["findings"]]
                self.done[path] = Scanned(**fields | {"findings": findings}).at(path)

    def finish(self, scan: Callable[[list[str]], Iterator[Scanned]]) -> Iterator[Scanned]:
        for scanned in scan([path for path in self._identities if path not in self.done]):
            self.done[scanned.path] = scanned
            unsettled = scanned.being_written or any(
                f.kind == "unreadable" for f in scanned.findings
            )
            if not unsettled:
                self._journal.record(self._identities[scanned.path], asdict(scanned))
            yield scanned
