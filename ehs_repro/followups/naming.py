"""Gives findings the names of their records. Where a symptom cannot tell, the bug's fix does."""

from ..catalog import records, shipped
from ..formats.protocol import Job
from ..identity import Signature, with_bug_names
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers


def named(workers: Workers, result: Result) -> Result:
    if not result.findings:  # The records take a tenth of a second to read.
        return result
    return with_bug_names(result, records.all_bugs(), workers.target.version)


def named_by_fixes(workers: Workers, job: Job, result: Result, timeout: float) -> Result:
    """A nameless finding is of a known bug in the same request, if that bug's fix removes it."""
    result = named(workers, result)
    for bug in map(records.bug, sorted({each.bug for each in result.findings if each.bug})):
        hurt = {each.request for each in result.findings if each.bug == bug.name} - {None}
        in_doubt = [each for each in result.findings if not each.bug and each.request in hurt]
        if not (in_doubt and bug.fix):
            continue
        patches = [*job.patches, str(shipped.patch_files()[bug.fix])]
        with_fix = job.follow_up(f"-{bug.fix}", patches=patches)
        fixed = named(workers, run_job(workers, with_fix, timeout).result)
        has_served = fixed.has_verdict and not any(
            each.request is None for each in fixed.findings if not each.is_race
        )
        for finding in in_doubt if has_served else ():
            if not Signature.of(finding, result).found_in(fixed):
                finding.bug, finding.cured_by = bug.name, bug.fix
    return result
