"""Which case shows, on a release, that a recorded bug's fix works."""

from typing import NamedTuple

from ..cases import BugRecord
from . import records
from .loading import CaseFile, shipped_cases


class FixTrial(NamedTuple):
    bug: BugRecord
    file: CaseFile
    patches: list[str]
    """The fixes of every bug that the case is recorded to have, as one may hide another."""


def _fixes_for(file: CaseFile, release: str) -> list[str]:
    """Also of those that only show once the others are fixed."""
    bugs = [records.bug(reference.name) for reference in file.case.bugs]
    return [*dict.fromkeys(bug.fix for bug in bugs if bug.fix and bug.affects(release))]


def fix_trials(release: str) -> list[FixTrial]:
    """A bug has none if each of its cases runs into a bug that has no fix."""
    curable = [f for f in shipped_cases() if all(bug.fix for bug in f.bugs_on(release))]
    trials = []
    for bug in records.all_bugs():
        showing = [f for f in curable if bug.name in [each.name for each in f.bugs_on(release)]]
        if showing:
            file = min(
                showing, key=lambda file: (file.case.bugs[0].name != bug.name, file.case.slow)
            )
            trials.append(FixTrial(bug, file, _fixes_for(file, release)))
    return trials
