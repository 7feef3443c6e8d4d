"""Keeps one vLLM engine running, to try many lists of requests without rebuilding the engine."""

from ..cases import Request
from ..formats.protocol import Job, Workload
from ..results import Result
from .child import Child, EndedError
from .jobs import await_result, not_started, start_job
from .workers import BrokenWorkerError, Workers


class WarmEngine:
    """A worker process that builds one vLLM engine and then runs lists of requests on it in turn.

    `built` is the result of building the engine. Call `run` only if `built` is a pass.
    """

    def __init__(self, workers: Workers, job: Job, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        self._job = job.changed(keep_warm=True)
        self.forks = workers.device == "virtual" and job.engine_survives_a_fork
        """Whether the worker can reset the engine by forking. If not, a reset needs a new worker.
        """
        self._starts = 0
        self._used = False
        self._child, self.built = self._start()

    def __enter__(self) -> "WarmEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._child:
            self._child.close()

    def _start(self) -> tuple[Child | None, Result]:
        """Start a worker and build the engine. Return the worker, if it started, and the result."""
        self._starts += 1
        try:
            child = start_job(self._workers, self._job.follow_up(f"/{self._starts}"))
        except (BrokenWorkerError, EndedError, OSError) as error:
            return None, not_started(self._job, error)
        return child, await_result(self._workers, child, self._job, self._timeout).result

    def run(self, requests: list[Request], fresh: bool) -> Result:
        """Run the requests on the engine, and return the checked result.

        With `fresh`, start from a newly built engine instead of the state that the previous call
        left. A worker that has died is replaced.
        """
        assert self._child, "run() was called although the worker did not start"
        if self._child.closed or (fresh and self._used and not self.forks):
            self._child.close()
            child, built = self._start()
            if child is None or built.cause:
                return built
            self._child = child
        self._used = True
        self._child.send(Workload(requests=requests, fresh=fresh))
        return await_result(self._workers, self._child, self._job, self._timeout).result
