"""Finds the release at which a case changes."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..catalog.loading import load_case
from ..errors import Exit, InputError
from ..options import RunOptions, TargetOptions
from ..policy import exit_status, judged
from ..reports.console import complain
from ..reports.issue import bisect_report
from ..results import Result
from ..session import Session
from ..targets import index
from ..targets.budget import DiskBudget
from .across_releases import run_on
from .bisection import find_boundary


def run_bisect(
    name: str, good: str, bad: str, run: RunOptions, disk_budget: float, full: bool
) -> Exit:
    file, session = load_case(name), Session(run)
    budget = DiskBudget(disk_budget, full or run.device == "cuda")
    passing, failing = index.resolve(good), index.resolve(bad)
    if passing == failing:
        raise InputError(f"--good and --bad are both {passing}.")
    older, newer = sorted((passing, failing))
    releases = [older, *index.releases(SpecifierSet(f">{older.public},<{newer.public}")), newer]
    budget.check([str(release) for release in releases])
    results: dict[Version, Result] = {}

    def verdict_on(release: Version) -> str:
        (tried,) = run_on(session, budget, TargetOptions(str(release)), [file])
        results[release] = judged(tried)
        return results[release].verdict

    for option, release, needed in (("--good", passing, "pass"), ("--bad", failing, "fail")):
        if (verdict := verdict_on(release)) != needed:
            end = results[release]
            complain(f"{option} is {release}, but {file.name} gives {verdict} there. {end.reason}")
            return exit_status([end.cause if verdict == "error" else "bad-input"])
    differs = {"pass": older == failing, "fail": older == passing}
    boundary = find_boundary(releases, lambda release: differs.get(verdict_on(release)))
    print(bisect_report(boundary, results, ["ehs-repro", "case", name, *run.as_arguments()]))
    print(boundary.first_different)
    return exit_status([None])
