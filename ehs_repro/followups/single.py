"""Runs one test case, and then the extra runs that confirm or explain its failure."""

from collections.abc import Callable

from ..formats.protocol import Job
from ..results import Result
from ..runner.jobs import Outcome, run_job
from ..runner.workers import Workers
from .control import run_model_control
from .naming import name_findings_by_fixes
from .other_order import with_other_orders

Control = Callable[[Workers, Job, float], Result | None]
"""A function that reruns a failed job without extraction or the drafter.

It returns None if that rerun passes, and otherwise a result that replaces the job's result.
"""


def run_with_follow_ups(
    workers: Workers, job: Job, timeout: float, control: Control | None = None
) -> Outcome:
    """Run a job, then any reruns that are needed to explain its failure.

    After a crash, a hang or wrong generated output, `control` reruns the model without extraction
    or the drafter. If that fails too, its result is returned instead. The default is
    `run_model_control` for a real architecture, and no such rerun for a model that is built in or
    known to work. Other reruns try the fixes of known bugs, and reverse the two accesses of each
    data race.
    """
    outcome = run_job(workers, job, timeout)
    # A later vLLM may rightly refuse to build a scaled-down model that an earlier one accepted.
    is_trusted = job.model_is_known_to_work and bool(outcome.result.requests)
    if not control and job.case.has_architecture and not is_trusted:
        control = run_model_control
    if control and outcome.result.needs_control and (result := control(workers, job, timeout)):
        return Outcome(result, outcome.trace)
    result = name_findings_by_fixes(workers, job, outcome.result, timeout)
    return Outcome(with_other_orders(workers, job, result, timeout), outcome.trace)
