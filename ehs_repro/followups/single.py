"""One case, with every further run that its result calls for."""

from collections.abc import Callable

from ..formats.protocol import Job
from ..results import Result
from ..runner.jobs import Outcome, run_job
from ..runner.workers import Workers
from .control import failed_control
from .naming import named_by_fixes
from .other_order import with_other_orders

Control = Callable[[Workers, Job, float], Result | None]


def try_case(workers: Workers, job: Job, timeout: float, control: Control | None = None) -> Outcome:
    """With no `control`, an architecture has that of its model, and a model of ours has none."""
    outcome = run_job(workers, job, timeout)
    control = control or (failed_control if job.case.has_architecture else None)
    if control and outcome.result.needs_control and (result := control(workers, job, timeout)):
        return Outcome(result, outcome.trace)
    result = named_by_fixes(workers, job, outcome.result, timeout)
    return Outcome(with_other_orders(workers, job, result, timeout), outcome.trace)
