"""Runs one case, and then the follow-up runs that its result calls for."""

from collections.abc import Callable

from ..formats.protocol import Job
from ..results import Result
from ..runner.jobs import Outcome, run_job
from ..runner.workers import Workers
from .control import run_model_control
from .naming import name_findings_by_fixes
from .other_order import with_other_orders

Control = Callable[[Workers, Job, float], Result | None]
"""A function that runs a control.

It returns None if the control passes, and otherwise a result that replaces the job's result.
"""


def run_with_follow_ups(
    workers: Workers, job: Job, timeout: float, control: Control | None = None
) -> Outcome:
    """Run a job, and then its control, known fixes and reordered races as needed.

    By default, a real architecture uses `run_model_control`, and the harness's own test models have
    no control.
    """
    outcome = run_job(workers, job, timeout)
    control = control or (run_model_control if job.case.has_architecture else None)
    if control and outcome.result.needs_control and (result := control(workers, job, timeout)):
        return Outcome(result, outcome.trace)
    result = name_findings_by_fixes(workers, job, outcome.result, timeout)
    return Outcome(with_other_orders(workers, job, result, timeout), outcome.trace)
