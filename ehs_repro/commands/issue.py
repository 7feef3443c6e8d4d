"""Runs a case, and prints its failure as a report for vLLM's tracker."""

import re
from pathlib import Path

from ..cases import BugRecord
from ..cases.fixes import Fix, UnrecognisedError, as_diff, changes
from ..catalog import records, shipped
from ..catalog.fixes import diff_of
from ..catalog.loading import CaseFile
from ..errors import Exit
from ..formats.protocol import JOB_FILE, Job
from ..options import CaseOptions, RunOptions, TargetOptions
from ..reports.console import err
from ..reports.issue import bug_report
from ..reports.script import standalone_script, why_no_script
from ..reports.terminal import say
from ..results import Result
from ..runner.script import output_of_script
from ..session import Session, opened
from ..targets import Target
from .suite import run_suite

_ALL_RIGHT = "All is right."
_LAST_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


def _what_the_script_does(
    script: Path, result: Result, fixes: list[Fix], target: Target, run: RunOptions
) -> str:
    def output_with(patches: list[Path]) -> str:
        variables = Session(run).variables
        return output_of_script(target, run.device.value, script, patches, variables, run.timeout)

    say(err, "Running the standalone script.")
    output = output_with([])
    said = re.findall(r"^WRONG: .*", output, re.MULTILINE)
    raised = {each.error for each in result.findings if each.error}
    errors = [line for line in _LAST_ERROR.findall(output) if any(name in line for name in raised)]
    said += errors[-1:]
    where = "on the virtual GPU" if run.device == "virtual" else "on a GPU"
    if not said:
        return f"This script has the same engine and requests, but {where} it did NOT fail."
    seen = f"This script needs only vLLM and a GPU. Run {where}, it ends with: {said[0]:.300}"
    if not fixes:
        return seen
    say(err, "Running it again, with the diff.")
    is_cured = _ALL_RIGHT in output_with([shipped.fix_files()[fix.name] for fix in fixes])
    cured = f"it prints: {_ALL_RIGHT}" if is_cured else "it still does NOT pass."
    return f"{seen.removesuffix('.')}. With the diff below, {cured}"


def _fitting_fixes(bugs: list[BugRecord], target: Target) -> tuple[list[Fix], str]:
    """And their diff. A checkout may have moved on from what they were written for."""
    fixes = [*{fix.name: fix for fix in map(diff_of, bugs) if fix}.values()]
    try:
        return fixes, as_diff(changes(fixes, target.package()))
    except UnrecognisedError as error:
        say(err, str(error))
        return [], ""


def run_issue(
    name: str, file: CaseFile, target: TargetOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    suite = run_suite([file], target, run, options, console=err)
    status = suite.finish()
    for result in suite.results:
        if not result.failed:
            say(err, f"There is no failure to report: {result.reason or 'the case passes.'}")
            continue
        # As it ran: of an architecture's trials, the first that failed.
        folder, script = Path(result.log or "").parent, ""
        is_built = (folder / JOB_FILE).exists()
        case = (
            Job.model_validate_json((folder / JOB_FILE).read_bytes()).case
            if is_built
            else file.case
        )
        names = dict.fromkeys(finding.bug for finding in result.findings)
        bugs = [records.bug(each) for each in names if each]
        with opened(target, run.device) as found:
            fixes, diff = _fitting_fixes(bugs, found)
            if why := "it takes a patch to show it" if run.patch else why_no_script(case, result):
                seen = f"There is no standalone script, as {why}."
            else:
                script = standalone_script(case, folder, result.steps)
                (path := folder / "reproduce.py").write_text(script)
                seen = _what_the_script_does(path, result, fixes, found, run)
        settings = [word for setting in options.settings or () for word in ("--set", setting)]
        chosen = target.as_arguments() or ["--vllm", suite.version]
        replay = ["ehs-repro", "case", name, *chosen, *run.as_arguments(), *settings]
        print(bug_report(result, suite.version, bugs, replay, script, seen, diff), end="")
    return status
