"""Plays a race the other way round, to show what it can do."""

from ..formats.protocol import Job
from ..identity import is_same_damage
from ..results import Finding, Result
from ..runner.jobs import run_job
from ..runner.workers import Workers


def _harm(
    workers: Workers, job: Job, usual: Result, stream: int, timeout: float
) -> list[Finding] | None:
    """What goes wrong only with that stream late. None if it cannot be played."""
    if job.case.ranks > 1:  # A late collective would hold up the other ranks for ever.
        return None
    case = job.case.changed(needs=[])
    late = job.follow_up(f"-late-{stream}", case=case, late_stream=stream, keep_warm=False)
    result = run_job(workers, late, timeout).result
    if not result.has_verdict:
        return None
    return [
        finding
        for finding in result.findings
        if not any(is_same_damage(finding, before) for before in usual.findings)
    ]


def with_other_orders(workers: Workers, job: Job, result: Result, timeout: float) -> Result:
    races = [finding for finding in result.findings if finding.is_race]
    streams = sorted({race.stream or 0 for race in races})
    harms = {stream: _harm(workers, job, result, stream, timeout) for stream in streams}
    for race in races:
        if (harm := harms[race.stream or 0]) is None:
            race.message += " The other order was not played."
        elif harm:
            race.other_order, race.request, race.rows = "harmful", harm[0].request, harm[0].rows
            race.message += f" Played with that stream late: {harm[0].message}"
        else:
            race.other_order = "harmless"
            race.message += " Played with that stream late, no row or token changed."
    return result.changed(reason=result.findings[0].message) if races else result
