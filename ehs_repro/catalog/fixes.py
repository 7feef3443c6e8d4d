"""The fixes of recorded bugs, and which case shows on a release that one works."""

from typing import NamedTuple

from ..cases import BugRecord
from ..cases.fixes import Fix, read_fix
from ..errors import InputError, did_you_mean
from . import records, shipped
from .loading import CaseFile, load_case, shipped_cases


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


def diff_of(bug: BugRecord) -> Fix | None:
    """None if it has no fix, or one that is only a `--patch`."""
    path = shipped.fix_files().get(bug.fix or "")
    return read_fix(path) if path else None


def bugs_named(name: str, release: str) -> list[BugRecord]:
    """By the name of a record, a fix or a case. Of several, those that the release has."""
    if name in shipped.bug_files():
        return [records.bug(name)]
    if bugs := [bug for bug in records.all_bugs() if bug.fix == name]:
        return [bug for bug in bugs if bug.affects(release)] or bugs
    if name in shipped.case_files():
        file = load_case(name)
        if bugs := file.bugs_on(release):
            return [records.bug(bug.name) for bug in bugs]
        raise InputError(f"The case {name} has no recorded bug on vLLM {release}.")
    known = [*shipped.bug_files(), *shipped.fix_files(), *shipped.case_files()]
    raise InputError(
        f"There is no bug, fix or case named {name!r:.200}.{did_you_mean(name, known)} "
        "`ehs-repro fix` lists the fixes."
    )


def diffs_of(bugs: list[BugRecord]) -> list[Fix]:
    for bug in (each for each in bugs if not diff_of(each)):
        if bug.redesign:
            raise InputError(f"{bug.name} has no fix, as vLLM needs a redesign: {bug.redesign}")
        patch = f" In the harness, --patch {bug.fix} fixes it." if bug.fix else ""
        raise InputError(f"{bug.name} has no diff, as only {bug.affected} has it.{patch}")
    return [*{fix.name: fix for fix in map(diff_of, bugs) if fix}.values()]


def cases_for(bugs: list[BugRecord], release: str) -> list[CaseFile]:
    """For each, the case about it that meets the fewest other bugs."""
    files, names = shipped_cases(), {bug.name for bug in bugs}

    def distance(file: CaseFile) -> tuple[int, bool]:
        return sum(bug.name not in names for bug in file.bugs_on(release)), file.case.slow

    chosen = (
        min((f for f in files if bug.name in [each.name for each in f.case.bugs]), key=distance)
        for bug in bugs
    )
    return [*{file.name: file for file in chosen}.values()]
