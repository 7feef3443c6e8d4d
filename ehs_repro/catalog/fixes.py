"""Looks up the fixes for known vLLM bugs, and chooses the cases that show whether a fix works."""

from typing import NamedTuple

from ..cases import BugRecord
from ..cases.fixes import Fix, read_fix
from ..errors import InputError, did_you_mean
from . import records, shipped
from .loading import CaseFile, load_case, shipped_cases


class FixCheck(NamedTuple):
    """A bug, a case that triggers it, and the patches with which that case should pass."""

    bug: BugRecord
    file: CaseFile
    patches: list[str]
    """The names of the fixes for all of the case's known bugs, because one bug may hide another."""


def _fixes_for(file: CaseFile, release: str) -> list[str]:
    """Return the names of the fixes for every bug that the case lists and this vLLM release has.

    A case may say that it shows a bug on only some of the releases that have the bug. That
    restriction is ignored here, because the bug may appear once the case's other bugs are fixed.
    """
    bugs = [records.bug(reference.name) for reference in file.case.bugs]
    return [*dict.fromkeys(bug.fix for bug in bugs if bug.fix and bug.affects(release))]


def fix_checks(release: str) -> list[FixCheck]:
    """Choose a case for each bug of the release, to check that the bug's fix makes the case pass.

    A bug is left out if each of its cases triggers some bug that has no fix.
    """
    fixable = [f for f in shipped_cases() if all(bug.fix for bug in f.bugs_on(release))]
    checks = []
    for bug in records.all_bugs():
        showing = [f for f in fixable if bug.name in [each.name for each in f.bugs_on(release)]]
        if showing:
            file = min(
                showing, key=lambda file: (file.case.bugs[0].name != bug.name, file.case.slow)
            )
            checks.append(FixCheck(bug, file, _fixes_for(file, release)))
    return checks


def diff_of(bug: BugRecord) -> Fix | None:
    """Return the edits to vLLM's source that fix the bug, or None if there are none.

    A bug that only an in-memory Python patch fixes also gives None.
    """
    path = shipped.fix_files().get(bug.fix or "")
    return read_fix(path) if path else None


def bugs_named(name: str, release: str) -> list[BugRecord]:
    """Return the known vLLM bugs that `name` refers to. It may name a bug, a fix or a test case.

    If the name covers several bugs, return those that affect this vLLM release. Raise InputError
    for an unknown name, or a case with no bug on the release.
    """
    if name in shipped.bug_files():
        return [records.bug(name)]
    if bugs := [bug for bug in records.all_bugs() if bug.fix == name]:
        return [bug for bug in bugs if bug.affects(release)] or bugs
    if name in shipped.case_files():
        file = load_case(name)
        if bugs := file.bugs_on(release):
            return [records.bug(bug.name) for bug in bugs]
        raise InputError(
            f"The case {name} has no recorded bug on vLLM {release}, so there is nothing to fix."
        )
    known = [*shipped.bug_files(), *shipped.fix_files(), *shipped.case_files()]
    raise InputError(
        f"There is no bug, fix or case named {name!r:.200}.{did_you_mean(name, known)} "
        "`ehs-repro fix` lists the fixes."
    )


def diffs_of(bugs: list[BugRecord]) -> list[Fix]:
    """Return the bugs' source fixes without duplicates. Raise InputError if a bug has none."""
    for bug in (each for each in bugs if not diff_of(each)):
        if bug.redesign:
            raise InputError(
                f"{bug.name} has no fix, because vLLM needs a redesign. {bug.redesign}"
            )
        patch = f" For a test run, --patch {bug.fix} fixes it in memory." if bug.fix else ""
        raise InputError(
            f"The bug {bug.name} has no diff to apply. It affects only vLLM "
            f"{bug.affected}. Upgrade vLLM to avoid it.{patch}"
        )
    return [*{fix.name: fix for fix in map(diff_of, bugs) if fix}.values()]


def cases_for(bugs: list[BugRecord], release: str) -> list[CaseFile]:
    """Return a test case that triggers each bug, without duplicates.

    Prefer the case that triggers the fewest other bugs on this vLLM release, and then a fast one.
    """
    files, names = shipped_cases(), {bug.name for bug in bugs}

    def distance(file: CaseFile) -> tuple[int, bool]:
        return sum(bug.name not in names for bug in file.bugs_on(release)), file.case.slow

    chosen = (
        min((f for f in files if bug.name in [each.name for each in f.case.bugs]), key=distance)
        for bug in bugs
    )
    return [*{file.name: file for file in chosen}.values()]
