"""Each fix, on the first and the last release on which a case shows its bug."""

from collections import defaultdict
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ehs_repro.catalog.fixes import FixTrial, fix_trials
from ehs_repro.catalog.loading import find_patch
from ehs_repro.followups.single import try_case
from ehs_repro.options import RunOptions, TargetOptions
from ehs_repro.session import Session
from ehs_repro.targets import NEWEST_TESTED, index
from ehs_repro.targets.budget import DiskBudget

from .timing import Rows

_GIGABYTES = 30


def _ends() -> dict[str, list[FixTrial]]:
    releases = [*map(str, index.releases(SpecifierSet(f">=0.17.1,<={NEWEST_TESTED}")))]
    by_bug = defaultdict(list)
    for release in releases:
        for trial in fix_trials(release):
            by_bug[trial.bug.name].append((release, trial))
    ends = [end for tried in by_bug.values() for end in dict([tried[0], tried[-1]]).items()]
    return {release: [trial for at, trial in ends if at == release] for release in releases}


def measure(scratch: Path) -> Rows:
    yield ["vLLM", "Bug", "Case", "Patches", "Verdict"]
    session, budget = Session(RunOptions(work_dir=scratch)), DiskBudget(_GIGABYTES, False)
    uncured = 0
    for release, trials in _ends().items():
        if not trials:
            continue
        budget.make_room_for(release)
        with session.workers(TargetOptions(release)) as workers:
            for bug, file, patches in trials:
                every_patch = [*file.patches, *map(find_patch, patches)]
                job = session.job(workers, file.name, file.case, every_patch)
                result = try_case(workers, job, session.options.timeout).result
                uncured += result.verdict != "pass"
                verdict = f"{result.verdict} {result.reason}".strip()
                yield [release, bug.name, file.name, ", ".join(patches), verdict]
    if uncured:
        raise SystemExit(f"{uncured} did not pass.")
