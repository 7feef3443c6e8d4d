"""Runs several test cases in parallel, each with the extra runs that its result calls for."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed

from ..catalog.architectures import gpu_model_for
from ..formats.protocol import Job
from ..runner.jobs import Outcome
from ..runner.workers import Workers
from .every_id import run_every_id
from .single import run_with_follow_ups
from .two_ranks import run_on_one_and_two_ranks


def _in_starting_order(jobs: list[Job]) -> list[Job]:
    """Return the jobs with the first one for each GPU model moved to the front.

    Each GPU model needs its own import of vLLM. In this order, the imports run side by side.
    """
    firsts: dict[str, Job] = {}
    for job in jobs:
        firsts.setdefault(gpu_model_for(job.case), job)
    return sorted(jobs, key=lambda job: all(job is not first for first in firsts.values()))


def run_jobs(
    workers: Workers,
    jobs: list[Job],
    at_once: int,
    timeout: float,
    on_start: Callable[[Job], None] = lambda job: None,
) -> Generator[Outcome, None, None]:
    """Run up to `at_once` test cases at a time, and yield their outcomes as they finish.

    Closing the generator early stops every worker process.
    """

    def run(job: Job) -> Outcome:
        on_start(job)
        if job.every_id:
            return run_every_id(workers, job, timeout, has_spare_core=at_once >= 2 * len(jobs))
        if job.also_on_two_ranks:
            return run_on_one_and_two_ranks(workers, job, timeout)
        return run_with_follow_ups(workers, job, timeout)

    with ThreadPoolExecutor(at_once) as pool:
        try:
            for future in as_completed([pool.submit(run, job) for job in _in_starting_order(jobs)]):
                yield future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            workers.stop()
            raise
