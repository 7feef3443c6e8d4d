"""The `bisect` command: finds the vLLM release at which a case's verdict changes."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..catalog.loading import load_case
from ..errors import Exit, InputError
from ..installations import index
from ..installations.budget import DiskBudget
from ..options import InstallationOptions, RunOptions
from ..policy import exit_status, with_final_verdict
from ..reports.console import complain
from ..reports.issue import bisect_report
from ..results import Result
from ..session import Session
from .across_releases import run_on_release
from .bisection import find_boundary


def run_bisect(
    name: str, good: str, bad: str, run: RunOptions, disk_budget: float, full: bool
) -> Exit:
    """Find the vLLM release at which the case `name` changes between passing and failing.

    First confirm that the case passes on `good` and fails on `bad`. Print a report, whose last line
    is the first release with the changed verdict. `disk_budget` limits the installed releases, in
    GB, and `full` installs them with their GPU libraries.
    """
    file, session = load_case(name), Session(run)
    budget = DiskBudget(disk_budget, full or run.device == "cuda")
    passing, failing = index.resolve(good), index.resolve(bad)
    if passing == failing:
        raise InputError(f"--good and --bad are both {passing}. Give two different releases.")
    older, newer = sorted((passing, failing))
    releases = [older, *index.releases(SpecifierSet(f">{older.public},<{newer.public}")), newer]
    budget.check([str(release) for release in releases])
    results: dict[Version, Result] = {}

    def verdict_on(release: Version) -> str:
        (case_result,) = run_on_release(session, budget, InstallationOptions(str(release)), [file])
        results[release] = with_final_verdict(case_result)
        return results[release].verdict

    for option, release, needed in (("--good", passing, "pass"), ("--bad", failing, "fail")):
        if (verdict := verdict_on(release)) != needed:
            end = results[release]
            complain(
                f"{option} is {release}, but the verdict of {file.name} on that release is "
                f"'{verdict}', not '{needed}'. {end.reason}"
            )
            return exit_status([end.cause if verdict == "error" else "bad-input"])
    differs = {"pass": older == failing, "fail": older == passing}
    boundary = find_boundary(releases, lambda release: differs.get(verdict_on(release)))
    print(bisect_report(boundary, results, ["ehs-repro", "case", name, *run.as_arguments()]))
    print(boundary.first_different)
    return exit_status([None])
