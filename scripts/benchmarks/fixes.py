"""Checks each bug's fix on the first and the last vLLM release on which a case triggers the bug."""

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

_DISK_BUDGET_GB = 30


def _checks_by_release() -> dict[str, list[FixCheck]]:
    """Return, for each release, the checks of the bugs that first or last occur on that release."""
    releases = [*map(str, index.releases(SpecifierSet(f">=0.17.1,<={NEWEST_TESTED}")))]
    by_bug = defaultdict(list)
    for release in releases:
        for check in fix_checks(release):
            by_bug[check.bug.name].append((release, check))
    ends = [end for runs in by_bug.values() for end in dict([runs[0], runs[-1]]).items()]
    return {release: [check for at, check in ends if at == release] for release in releases}


def measure(scratch: Path) -> Rows:
    """Run each bug's case with its fixes applied, and exit with an error if any does not pass."""
    yield ["vLLM", "Bug", "Case", "Patches", "Verdict"]
    session, budget = Session(RunOptions(work_dir=scratch)), DiskBudget(_DISK_BUDGET_GB, False)
    still_failing = 0
    for release, checks in _checks_by_release().items():
        if not checks:
            continue
        budget.make_room_for(release)
        with session.workers(InstallationOptions(release)) as workers:
            for bug, file, patches in checks:
                every_patch = [*file.patches, *map(find_patch, patches)]
                job = session.job(workers, file.name, file.case, every_patch)
                result = run_with_follow_ups(workers, job, session.options.timeout).result
                still_failing += result.verdict != "pass"
                verdict = f"{result.verdict} {result.reason}".strip()
                yield [release, bug.name, file.name, ", ".join(patches), verdict]
    if still_failing:
        raise SystemExit(f"{still_failing} of the cases above did not pass with their fixes.")
