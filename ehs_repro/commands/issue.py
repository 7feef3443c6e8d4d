"""Runs a case, and prints its failure as a report for vLLM's tracker."""

import re
from pathlib import Path

from ..catalog import records
from ..catalog.loading import CaseFile
from ..errors import Exit
from ..formats.protocol import JOB_FILE, Job
from ..reports.console import err
from ..reports.issue import bug_report
from ..reports.script import standalone_script, why_no_script
from ..reports.terminal import say
from ..results import Result
from ..runner.script import output_of_script
from .options import CaseOptions, RunOptions, TargetOptions
from .session import Session, opened
from .suite import run_suite

_LAST_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


def _what_the_script_does(
    script: Path, result: Result, target: TargetOptions, run: RunOptions
) -> str:
    say(err, "Running the standalone script.")
    with opened(target, run.device) as found:
        output = output_of_script(
            found, run.device.value, script, Session(run).variables, run.timeout
        )
    said = re.findall(r"^WRONG: .*", output, re.MULTILINE)
    raised = {each.error for each in result.findings if each.error}
    errors = [line for line in _LAST_ERROR.findall(output) if any(name in line for name in raised)]
    said += errors[-1:]
    where = "on the virtual GPU" if run.device == "virtual" else "on a GPU"
    if said:
        return f"This script needs only vLLM and a GPU. Run {where}, it ends with: {said[0]:.300}"
    return f"This script has the same engine and requests, but {where} it did NOT show the failure."


def run_issue(
    name: str, file: CaseFile, target: TargetOptions, run: RunOptions, options: CaseOptions
) -> Exit:
    suite = run_suite([file], target, run, options, console=err)
    status = suite.finish()
    for result in suite.results:
        if result.verdict != "fail":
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
        if why := "it takes a patch to show it" if run.patch else why_no_script(case, result):
            seen = f"There is no standalone script, as {why}."
        else:
            (path := folder / "reproduce.py").write_text(
                script := standalone_script(case, folder, result.steps)
            )
            seen = _what_the_script_does(path, result, target, run)
        names = dict.fromkeys(finding.bug for finding in result.findings)
        bugs = [records.bug(each) for each in names if each]
        settings = [word for setting in options.settings or () for word in ("--set", setting)]
        chosen = target.as_arguments() or ["--vllm", suite.version]
        replay = ["ehs-repro", "case", name, *chosen, *run.as_arguments(), *settings]
        print(bug_report(result, suite.version, bugs, replay, script, seen), end="")
    return status
