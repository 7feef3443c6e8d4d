"""One case, with every further run that its result calls for."""

from ..formats.protocol import Job
from ..runner.jobs import Outcome, run_job
from ..runner.workers import Workers
from .control import failed_control, is_in_doubt
from .naming import named_by_fixes
from .other_order import with_other_orders


def try_case(workers: Workers, job: Job, timeout: float) -> Outcome:
    outcome = run_job(workers, job, timeout)
    needs_control = job.case.has_architecture and is_in_doubt(outcome.result)
    if needs_control and (result := failed_control(workers, job, timeout)):
        return Outcome(result, outcome.trace)
    result = named_by_fixes(workers, job, outcome.result, timeout)
    return Outcome(with_other_orders(workers, job, result, timeout), outcome.trace)
