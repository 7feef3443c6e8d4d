"""Each fix, on the first and the last release on which a case shows its bug."""

from collections import defaultdict
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ehs_repro.catalog.fixes import FixCheck, fix_checks
from ehs_repro.catalog.loading import find_patch
from ehs_repro.followups.single import run_with_follow_ups
from ehs_repro.installations import NEWEST_TESTED, index
from ehs_repro.installations.budget import DiskBudget
from ehs_repro.options import InstallationOptions, RunOptions
from ehs_repro.session import Session

from .timing import Rows

_GIGABYTES = 30


def _ends() -> dict[str, list[FixCheck]]:
    releases = [*map(str, index.releases(SpecifierSet(f">=0.17.1,<={NEWEST_TESTED}")))]
    by_bug = defaultdict(list)
    for release in releases:
        for check in fix_checks(release):
            by_bug[check.bug.name].append((release, check))
    ends = [end for tried in by_bug.values() for end in dict([tried[0], tried[-1]]).items()]
    return {release: [check for at, check in ends if at == release] for release in releases}


def measure(scratch: Path) -> Rows:
    yield ["vLLM", "Bug", "Case", "Patches", "Verdict"]
    session, budget = Session(RunOptions(work_dir=scratch)), DiskBudget(_GIGABYTES, False)
    uncured = 0
    for release, checks in _ends().items():
        if not checks:
            continue
        budget.make_room_for(release)
        with session.workers(InstallationOptions(release)) as workers:
            for bug, file, patches in checks:
                every_patch = [*file.patches, *map(find_patch, patches)]
                job = session.job(workers, file.name, file.case, every_patch)
                result = run_with_follow_ups(workers, job, session.options.timeout).result
                uncured += result.verdict != "pass"
                verdict = f"{result.verdict} {result.reason}".strip()
                yield [release, bug.name, file.name, ", ".join(patches), verdict]
    if uncured:
        raise SystemExit(f"{uncured} did not pass.")
