"""The `fix` command: lists, prints, applies and reverts source fixes for known vLLM bugs."""

import sys
from pathlib import Path
from typing import Literal

from ..cases import BugRecord
from ..cases.fixes import Fix, UnrecognisedError, as_diff, changes
from ..catalog import records
from ..catalog.fixes import bugs_named, cases_for, diff_of, diffs_of
from ..errors import Exit
from ..installations import Installation, fixing
from ..options import CaseOptions, InstallationOptions, RunOptions
from ..policy import outcome
from ..reports.console import err
from ..reports.terminal import print_summary, print_table, say
from ..results import Result, counted
from ..session import Session, opened
from .suite import run_suite

State = Literal["applies", "applied", "does not fit", "no diff"]


def _state(fix: Fix | None, package: Path) -> State:
    """Return whether the fix can be applied to the vLLM source in the folder `package`.

    The answer is "applies", "applied" (already), "does not fit" (the source is not what the fix
    expects), or "no diff" if `fix` is None.
    """
    try:
        return "no diff" if fix is None else "applies" if changes([fix], package) else "applied"
    except UnrecognisedError:
        return "does not fit"


def _bugs(names: list[str], installation: Installation) -> list[BugRecord]:
    """Return the known bugs that these names of bugs, cases or fixes refer to, each once."""
    return [
        *{
            bug.name: bug for name in names for bug in bugs_named(name, installation.version)
        }.values()
    ]


def _write_fix_states(
    bugs: list[BugRecord], installation: Installation, options: CaseOptions
) -> list[Result]:
    """Write the JSON, JUnit or Markdown reports that `options` request, with one result per bug.

    Return those results. No case has run, so each is marked as skipped, and its `reason` is the
    state of the bug's fix, such as "applies" or "applied".
    """
    package, release = installation.package(), installation.version
    results = [
        Result(case=bug.name, **outcome("not-applicable", _state(diff_of(bug), package)))
        for bug in bugs
    ]
    options.outputs().write_results(release, results)
    return results


def _bugs_affecting(installation: Installation) -> list[BugRecord]:
    return [bug for bug in records.all_bugs() if bug.affects(installation.version)]


def show(
    names: list[str], vllm_options: InstallationOptions, run: RunOptions, options: CaseOptions
) -> None:
    """Print the diff that fixes the named bugs. With no names, list this release's known bugs."""
    console = options.outputs().console
    with opened(vllm_options, run.device) as installation:
        bugs = _bugs(names, installation) if names else _bugs_affecting(installation)
        diff = as_diff(changes(diffs_of(bugs), installation.package())) if names else ""
        results = _write_fix_states(bugs, installation, options)
    if not names:
        rows = [
            (bug.name, bug.fix or "-", result.reason, bug.summary)
            for bug, result in zip(bugs, results, strict=True)
        ]
        print_table(console, ("bug", "fix", "state", "summary"), rows)
    elif diff:
        sys.stdout.buffer.write(diff.encode())
    else:
        say(err, f"vLLM {installation.version} needs no change for this fix, so the diff is empty.")


def apply(
    names: list[str], vllm_options: InstallationOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    """Apply the fixes to the installed vLLM, and run the bugs' cases to confirm them.

    Roll the edits back if the cases do not confirm the fixes, or if the run is interrupted.
    """
    console = options.outputs().console
    # Creating a Session validates the options, which must happen before any file is edited.
    Session(run)
    with opened(vllm_options, run.device) as installation:
        bugs, package = _bugs(names, installation), installation.package()
        changed = fixing.apply(diffs_of(bugs), package)
    say(console, f"Changed {counted(len(changed), 'file')} in {package}.")
    for file in changed:
        say(console, f"  {file}")
    is_confirmed = False
    try:
        suite = run_suite(cases_for(bugs, installation.version), vllm_options, run, options)
        is_confirmed = suite.decision.status != Exit.INTERRUPTED and all(
            _shows_the_fix_works(result, bugs) for result in suite.results
        )
        print_summary(suite.console, suite.results)
    finally:
        if changed and not is_confirmed:
            fixing.roll_back(changed, package)
            say(
                console,
                "The tests did not confirm the fixes, so the edits were rolled back.",
                "yellow",
            )
        elif changed:
            say(console, "Restart any running vLLM server. To undo the fixes, use --revert.")
    return suite.finish()


def _shows_the_fix_works(result: Result, fixed: list[BugRecord]) -> bool:
    """Return True if the case passed, or failed only because of known bugs not in `fixed`."""
    names = {None, *(bug.name for bug in fixed)}
    has_only_other_bugs = result.failed and names.isdisjoint(f.bug for f in result.findings)
    return result.passed or has_only_other_bugs


def revert(vllm_options: InstallationOptions, run: RunOptions, options: CaseOptions) -> None:
    """Restore every file of the installed vLLM that `apply` edited."""
    console = options.outputs().console
    with opened(vllm_options, run.device) as installation:
        restored = fixing.revert(package := installation.package())
        _write_fix_states(_bugs_affecting(installation), installation, options)
    say(console, f"Restored {counted(len(restored), 'file')} in {package}.")
