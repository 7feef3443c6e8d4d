"""Labels each fault found in a run with the known vLLM bug that it matches, if any."""

from ..catalog import records, shipped
from ..formats.protocol import Job
from ..identity import Signature, with_bug_names
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers


def name_findings(workers: Workers, result: Result) -> Result:
    """Return the result with each finding's `bug` set to the known vLLM bug that it matches.

    `workers` only supplies the vLLM release. Nothing is run.
    """
    if not result.findings:  # Avoid loading the records, which takes a tenth of a second.
        return result
    return with_bug_names(result, records.all_bugs(), workers.installation.version)


def name_findings_by_fixes(workers: Workers, job: Job, result: Result, timeout: float) -> Result:
    """Return the result with each finding's `bug` set to a known vLLM bug, where one applies.

    Findings are first matched against the bugs' symptoms. If one matches none, but a known bug
    occurred in the same request, the job is rerun with that bug's fix. The finding is attributed to
    the bug if it then disappears.
    """
    result = name_findings(workers, result)
    for bug in map(records.bug, sorted({each.bug for each in result.findings if each.bug})):
        affected_requests = {each.request for each in result.findings if each.bug == bug.name} - {
            None
        }
        unnamed = [
            each for each in result.findings if not each.bug and each.request in affected_requests
        ]
        if not (unnamed and bug.fix):
            continue
        patches = [*job.patches, str(shipped.patch_files()[bug.fix])]
        with_fix = job.follow_up(f"-{bug.fix}", patches=patches)
        fixed = name_findings(workers, run_job(workers, with_fix, timeout).result)
        ran_to_completion = fixed.has_verdict and not any(
            each.request is None for each in fixed.findings if not each.is_race
        )
        for finding in unnamed if ran_to_completion else ():
            if not Signature.of(finding, result).found_in(fixed):
                finding.bug, finding.cured_by = bug.name, bug.fix
    return result
