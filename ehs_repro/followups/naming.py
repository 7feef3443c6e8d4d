"""Labels findings with the names of the recorded bugs that they match."""

from ..catalog import records, shipped
from ..formats.protocol import Job
from ..identity import Signature, with_bug_names
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers


def name_findings(workers: Workers, result: Result) -> Result:
    """Return the result with each finding's `bug` set to the record whose symptoms it matches."""
    if not result.findings:  # Avoid loading the records, which takes a tenth of a second.
        return result
    return with_bug_names(result, records.all_bugs(), workers.installation.version)


def name_findings_by_fixes(workers: Workers, job: Job, result: Result, timeout: float) -> Result:
    """Label findings by their symptoms, and then by running the case again with a bug's fix.

    A finding that matches no record is attributed to a known bug if that bug occurred in the same
    request and its fix removes the finding.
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
