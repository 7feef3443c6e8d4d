"""A child that builds one engine and then runs workload after workload on it."""

from ..cases import Request
from ..formats.protocol import Job, Workload
from ..results import Result
from .child import Child, EndedError
from .jobs import await_result, not_started, start_job
from .workers import BrokenWorkerError, Workers


class WarmEngine:
    def __init__(self, workers: Workers, job: Job, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        self._job = job.changed(keep_warm=True)
        self.forks = workers.device == "virtual" and not job.case.has_processes
        """Where it cannot, a fresh engine takes a new child."""
        self._starts = 0
        self._used = False
        self._child, self.built = self._start()

    def __enter__(self) -> "WarmEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._child:
            self._child.close()

    def _start(self) -> tuple[Child | None, Result]:
        self._starts += 1
        try:
            child = start_job(self._workers, self._job.follow_up(f"/{self._starts}"))
        except (BrokenWorkerError, EndedError, OSError) as error:
            return None, not_started(self._job, error)
        return child, await_result(self._workers, child, self._job, self._timeout).result

    def run(self, requests: list[Request], fresh: bool) -> Result:
        assert self._child, "only an engine that was built is given requests"
        if self._child.closed or (fresh and self._used and not self.forks):
            self._child.close()
            child, built = self._start()
            if child is None or built.cause:
                return built
            self._child = child
        self._used = True
        self._child.send(Workload(requests=requests, fresh=fresh))
        return await_result(self._workers, self._child, self._job, self._timeout).result
