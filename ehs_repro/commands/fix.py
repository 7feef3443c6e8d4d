"""Lists fixes, prints them as a diff, and applies them to an environment."""

import sys
from pathlib import Path
from typing import Literal

from ..cases import BugRecord
from ..cases.fixes import Fix, UnrecognisedError, as_diff, changes
from ..catalog import records
from ..catalog.fixes import bugs_named, cases_for, diff_of, diffs_of
from ..errors import Exit
from ..options import CaseOptions, RunOptions, TargetOptions
from ..policy import outcome
from ..reports.console import err
from ..reports.terminal import print_summary, print_table, say
from ..results import Result, counted
from ..session import Session, opened
from ..targets import Target, fixing
from .suite import run_suite

State = Literal["applies", "applied", "does not fit", "no diff"]


def _state(fix: Fix | None, package: Path) -> State:
    try:
        return "no diff" if fix is None else "applies" if changes([fix], package) else "applied"
    except UnrecognisedError:
        return "does not fit"


def _bugs(names: list[str], target: Target) -> list[BugRecord]:
    return [*{bug.name: bug for name in names for bug in bugs_named(name, target.version)}.values()]


def _report(bugs: list[BugRecord], target: Target, options: CaseOptions) -> list[Result]:
    """No case has run, so each is a skip, whose reason is the state of its fix."""
    package, release = target.package(), target.version
    results = [
        Result(case=bug.name, **outcome("not-applicable", _state(diff_of(bug), package)))
        for bug in bugs
    ]
    options.outputs().write_results(release, results)
    return results


def _recorded_for(target: Target) -> list[BugRecord]:
    return [bug for bug in records.all_bugs() if bug.affects(target.version)]


def show(names: list[str], chosen: TargetOptions, run: RunOptions, options: CaseOptions) -> None:
    console = options.outputs().console
    with opened(chosen, run.device) as target:
        bugs = _bugs(names, target) if names else _recorded_for(target)
        diff = as_diff(changes(diffs_of(bugs), target.package())) if names else ""
        results = _report(bugs, target, options)
    if not names:
        rows = [
            (bug.name, bug.fix or "-", result.reason, bug.summary)
            for bug, result in zip(bugs, results, strict=True)
        ]
        print_table(console, ("bug", "fix", "state", "summary"), rows)
    elif diff:
        sys.stdout.buffer.write(diff.encode())
    else:
        say(err, f"vLLM {target.version} has that already, so the diff is empty.")


def apply(names: list[str], chosen: TargetOptions, run: RunOptions, options: CaseOptions) -> Exit:
    console = options.outputs().console
    Session(run)  # It refuses bad options, which has to come before any change.
    with opened(chosen, run.device) as target:
        bugs, package = _bugs(names, target), target.package()
        changed = fixing.apply(diffs_of(bugs), package)
    say(console, f"Changed {counted(len(changed), 'file')} in {package}.")
    for file in changed:
        say(console, f"  {file}")
    is_confirmed = False
    try:
        suite = run_suite(cases_for(bugs, target.version), chosen, run, options)
        is_confirmed = suite.decision.status != Exit.INTERRUPTED and all(
            _shows_the_fix_works(result, bugs) for result in suite.results
        )
        print_summary(suite.console, suite.results)
    finally:
        if changed and not is_confirmed:
            fixing.roll_back(changed, package)
            say(console, "The cases did not confirm the fixes, so they were rolled back.", "yellow")
        elif changed:
            say(console, "Restart any running server. --revert takes the fixes out again.")
    return suite.finish()


def _shows_the_fix_works(result: Result, fixed: list[BugRecord]) -> bool:
    """Return True for a pass, or a failure that is wholly of recorded bugs that were not named."""
    names = {None, *(bug.name for bug in fixed)}
    is_of_others = result.failed and names.isdisjoint(f.bug for f in result.findings)
    return result.passed or is_of_others


def revert(chosen: TargetOptions, run: RunOptions, options: CaseOptions) -> None:
    console = options.outputs().console
    with opened(chosen, run.device) as target:
        restored = fixing.revert(package := target.package())
        _report(_recorded_for(target), target, options)
    say(console, f"Restored {counted(len(restored), 'file')} in {package}.")
