"""Reruns a case that has a data race between CUDA streams, with the two accesses reversed.

This shows whether the race can corrupt the output.
"""

from ..formats.protocol import Job
from ..identity import is_same_damage
from ..results import Finding, Result
from ..runner.jobs import run_job
from ..runner.workers import Workers


def _findings_with_delayed_stream(
    workers: Workers, job: Job, original: Result, stream: int, timeout: float
) -> list[Finding] | None:
    """Rerun the job with the CUDA stream `stream` delayed, and return the new findings.

    A finding is new if `original`, the result without the delay, does not have it. Return None if
    the job has several ranks, or if the rerun neither passes nor fails.
    """
    if job.case.ranks > 1:  # A delayed collective would block the other ranks forever.
        return None
    case = job.case.changed(needs=[])
    late = job.follow_up(f"-late-{stream}", case=case, late_stream=stream, keep_warm=False)
    result = run_job(workers, late, timeout).result
    if not result.has_verdict:
        return None
    return [
        finding
        for finding in result.findings
        if not any(is_same_damage(finding, before) for before in original.findings)
    ]


def with_other_orders(workers: Workers, job: Job, result: Result, timeout: float) -> Result:
    """Rerun the job with each data race's two accesses reversed, and note whether that does harm.

    The order is reversed by delaying the CUDA stream of the earlier access, in one rerun for each
    such stream. Return the result, with the outcome added to the message of each race finding, and
    its `other_order` set to "harmful" or "harmless" if the rerun could be judged.
    """
    races = [finding for finding in result.findings if finding.is_race]
    streams = sorted({race.stream or 0 for race in races})
    harms = {
        stream: _findings_with_delayed_stream(workers, job, result, stream, timeout)
        for stream in streams
    }
    for race in races:
        if (harm := harms[race.stream or 0]) is None:
            race.message += (
                " ehs-repro could not test whether the output changes when the two accesses run in "
                "the opposite order."
            )
        elif harm:
            race.other_order, race.request, race.rows = "harmful", harm[0].request, harm[0].rows
            race.message += (
                " A rerun with the two accesses in the opposite order went wrong: "
                f"{harm[0].message}"
            )
        else:
            race.other_order = "harmless"
            race.message += (
                " A rerun with the two accesses in the opposite order changed no saved row or "
                "token."
            )
    return result.changed(reason=result.findings[0].message) if races else result
