from typing import Annotated

from typer import Option

from ..errors import InputError
from .options import CaseName, DiskGigabytes, RunOptions, TargetOptions


def bisect(
    name: CaseName,
    good: Annotated[str, Option(metavar="RELEASE", help="A release where the case passes.")],
    bad: Annotated[str, Option(metavar="RELEASE", help="One where it fails, older or newer.")],
    run: RunOptions,
    disk_budget: DiskGigabytes = 30,
) -> None:
    """Find the release that broke a case, or that fixed it."""
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    from ..catalog import load_case
    from ..reports.issue import bisect_report
    from ..results import Result
    from ..search import find_boundary
    from ..targets import index
    from ..targets.budget import DiskBudget
    from .releases import run_on
    from .session import Session

    file, session, budget = load_case(name), Session(run), DiskBudget(disk_budget)
    passing, failing = index.resolve(good), index.resolve(bad)
    if passing == failing:
        raise InputError(f"--good and --bad are both {passing}.")
    older, newer = sorted((passing, failing))
    releases = [older, *index.releases(SpecifierSet(f">={older},!={older},<{newer}")), newer]
    budget.check([str(release) for release in releases])
    results: dict[Version, Result] = {}

    def verdict_on(release: Version) -> str:
        (results[release],) = run_on(session, budget, TargetOptions(str(release)), [file])
        return results[release].verdict

    for option, release, needed in (("--good", passing, "pass"), ("--bad", failing, "fail")):
        if (verdict := verdict_on(release)) != needed:
            reason = results[release].reason
            raise InputError(
                f"{option} is {release}, but {file.name} gives {verdict} there. {reason}"
            )
    differs = {"pass": older == failing, "fail": older == passing}
    boundary = find_boundary(releases, lambda release: differs.get(verdict_on(release)))
    print(bisect_report(boundary, results, ["ehs-repro", "case", name, *run.as_arguments()]))
    print(boundary.first_different)
