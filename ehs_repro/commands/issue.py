"""`case --issue`: runs a case and prints its failure as a bug report for vLLM's tracker."""

import re
from pathlib import Path

from ..cases import BugRecord
from ..cases.fixes import Fix, UnrecognisedError, as_diff, changes
from ..catalog import records, shipped
from ..catalog.fixes import diff_of
from ..catalog.loading import CaseFile
from ..errors import Exit
from ..formats.protocol import JOB_FILE, Job
from ..installations import Installation
from ..options import CaseOptions, InstallationOptions, RunOptions
from ..reports.console import err
from ..reports.issue import bug_report
from ..reports.script import standalone_script, why_no_script
from ..reports.terminal import say
from ..results import Result
from ..runner.script import output_of_script
from ..session import Session, opened
from .suite import run_suite

_SCRIPT_PASSED = "OK: the saved hidden states match Transformers."
"""The line that a passing script prints. It must equal the text in script_parts/main.py."""
_LAST_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


def _run_and_describe_script(
    script: Path, result: Result, fixes: list[Fix], installation: Installation, run: RunOptions
) -> str:
    """Run the reproduction script, and return a bug report paragraph on whether it failed too.

    `result` is the failure that the script should reproduce. If it does and there are `fixes`, run
    the script again with them applied in memory, and say whether it then passes.
    """

    def output_with(patches: list[Path]) -> str:
        variables = Session(run).variables
        return output_of_script(
            installation, run.device.value, script, patches, variables, run.timeout
        )

    say(err, "Running the standalone script.")
    output = output_with([])
    failure_lines = re.findall(r"^WRONG: .*", output, re.MULTILINE)
    raised = {each.error for each in result.findings if each.error}
    errors = [line for line in _LAST_ERROR.findall(output) if any(name in line for name in raised)]
    failure_lines += errors[-1:]
    where = "on ehs-repro's virtual GPU" if run.device == "virtual" else "on a real GPU"
    if not failure_lines:
        return (
            "This script uses the same engine settings and requests without ehs-repro, but it did "
            f"NOT reproduce the failure when run {where}."
        )
    script_summary = (
        "This script reproduces the failure with only vLLM and a GPU. It builds a small model with "
        f"random weights, so it downloads nothing. When run {where}, it printed: "
        f"{failure_lines[0]:.300}"
    )
    if not fixes:
        return script_summary
    say(err, "Running the script again with the fix applied.")
    is_fixed = _SCRIPT_PASSED in output_with([shipped.fix_files()[fix.name] for fix in fixes])
    with_fix = "the script passes." if is_fixed else "the script still does NOT pass."
    return f"{script_summary.removesuffix('.')}. With the diff below applied, {with_fix}"


def _applicable_fixes(bugs: list[BugRecord], installation: Installation) -> tuple[list[Fix], str]:
    """Return the fixes for these bugs and their combined diff.

    Return no fixes if any of them does not match the source, as can happen with a newer checkout.
    """
    fixes = [*{fix.name: fix for fix in map(diff_of, bugs) if fix}.values()]
    try:
        return fixes, as_diff(changes(fixes, installation.package()))
    except UnrecognisedError as error:
        say(err, str(error))
        return [], ""


def run_issue(
    name: str,
    file: CaseFile,
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
) -> Exit:
    """Run the case, and print a Markdown bug report if it fails.

    Only the report goes to standard output. All other text goes to standard error.
    """
    suite = run_suite([file], vllm_options, run, options, console=err)
    status = suite.finish()
    for result in suite.results:
        if not result.failed:
            say(err, f"There is no failure to report: {result.reason or 'the case passes.'}")
            continue
        # Read the case as it actually ran, from the job's folder. An architecture is run several
        # times with different settings, and the result points at the first run that failed.
        folder, script = Path(result.log or "").parent, ""
        saved = folder / JOB_FILE
        case = Job.model_validate_json(saved.read_bytes()).case if saved.exists() else file.case
        names = dict.fromkeys(finding.bug for finding in result.findings)
        bugs = [records.bug(each) for each in names if each]
        with opened(vllm_options, run.device) as installation:
            fixes, diff = _applicable_fixes(bugs, installation)
            if (
                why := "this run changed vLLM with --patch"
                if run.patch
                else why_no_script(case, result)
            ):
                script_summary = f"There is no standalone script, because {why}."
            else:
                script = standalone_script(case, folder, result.steps)
                (path := folder / "reproduce.py").write_text(script)
                script_summary = _run_and_describe_script(path, result, fixes, installation, run)
        settings = [word for setting in options.settings or () for word in ("--set", setting)]
        chosen = vllm_options.as_arguments() or ["--vllm", suite.version]
        replay = ["ehs-repro", "case", name, *chosen, *run.as_arguments(), *settings]
        print(bug_report(result, suite.version, bugs, replay, script, script_summary, diff), end="")
    return status
