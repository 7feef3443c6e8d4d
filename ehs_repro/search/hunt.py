"""The loop of the random bug search: runs generated requests on several vLLM engines at once.

Each new failure is reduced to a small case, which is run again to confirm it.
"""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from ..cases import Case
from ..errors import InputError
from ..followups.naming import name_findings
from ..followups.single import run_with_follow_ups
from ..formats.protocol import Job
from ..formats.search_results import Failure, SearchStatistics
from ..identity import Signature, root_findings
from ..policy import ResultWithExpectation, with_final_verdict
from ..results import Finding, Result
from ..runner.jobs import run_job
from ..runner.warm_engine import WarmEngine
from ..runner.workers import Workers
from ..session.expectations import accepting_a_refused_model, expected_of_model
from .generate import EngineConfiguration
from .minimize import Requests, join_workloads, minimize_engine, minimize_requests

_MINIMIZE_SECONDS = 20
_SMALL_ENOUGH = 3
"""A confirmed failure with at most this many requests is not minimized again."""
_MOST_REFUSALS, _MOST_ERRORS = 100, 3
"""A search in which no engine has started gives up after this many refused settings, or errors."""


def _is_valid(case: Case, requests: Requests) -> bool:
    """Return True if the case passes validation with these requests."""
    try:
        return bool(case.changed(requests=requests))
    except ValueError:
        return False


@dataclass
class Hunt:
    """One random search for vLLM bugs. Call `run`, then read the results from `statistics`.

    Each new failure is reduced to a small case, which is run again in a new process to confirm it.
    """

    workers: Workers
    make_job: Callable[[str, Case], Job]
    configurations: Iterator[EngineConfiguration]
    seconds: float
    """The time budget of the whole search."""
    timeout: float
    """The time limit in seconds for one list of requests, or for one rerun of a failure."""
    most_workloads: int | None = None
    minimizes_engine: bool = True
    """Whether minimizing a failure may also turn off engine features."""
    on_progress: Callable[[SearchStatistics], None] = lambda statistics: None
    on_result: Callable[[Case, Result], None] = lambda case, result: None
    on_failure: Callable[[Failure], None] = lambda failure: None
    statistics: SearchStatistics = field(default_factory=SearchStatistics)

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._in_follow_up: list[Signature] = []
        """The identifying keys of the failures that a thread is minimizing or rerunning now."""
        self._removed_by_a_fix: list[Signature] = []
        """Failures that match no known bug's symptoms, but that disappeared with a known bug's fix.
        """
        self._started: float | None = None
        self._workloads_assigned = 0
        """The number of workloads handed to search threads, which `most_workloads` limits."""

    def run(self, threads: int) -> None:
        """Search with this many threads until the time or the workload limit is used up."""
        with ThreadPoolExecutor(threads) as pool:
            try:
                for future in as_completed(
                    [pool.submit(self._search_thread) for _ in range(threads)]
                ):
                    future.result()
            except BaseException:
                self.workers.stop()
                raise
            finally:
                self.statistics.seconds = self._elapsed()

    def _elapsed(self) -> float:
        """Return the seconds since the first engine was built, which excludes importing vLLM."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def _next_configuration(self) -> EngineConfiguration | None:
        """Return the next engine configuration to run, or None if the search should stop."""
        with self._lock:
            left = (
                None
                if self.most_workloads is None
                else self.most_workloads - self._workloads_assigned
            )
            cannot_start = not self.statistics.engines and (
                len(self.statistics.others) > _MOST_REFUSALS
                or self.statistics.reasons("error").total() > _MOST_ERRORS
            )
            seconds_left = max(self.seconds - self._elapsed(), 0)
            configuration = next(
                each for each in self.configurations if each.seconds_to_start <= seconds_left
            )
            is_out_of_time = (
                self.statistics.workloads
                and self._elapsed() >= self.seconds
                and not configuration.is_required
            )
            if left == 0 or cannot_start or is_out_of_time:
                return None
            configuration = replace(configuration, workloads=configuration.workloads[:left])
            self._workloads_assigned += len(configuration.workloads)
            return configuration

    def _search_thread(self) -> None:
        """Build one engine after another and run its workloads, until the search stops."""
        while configuration := self._next_configuration():
            job = self.make_job("engine", configuration.case)
            with WarmEngine(self.workers, job, self.timeout) as warm:
                self._started = self._started or time.monotonic()
                can_delete_logs = self._run_workloads(configuration, warm)
            if can_delete_logs:
                # Delete the engine's logs, because a long search would otherwise fill the disk.
                shutil.rmtree(job.directory, ignore_errors=True)

    def _run_workloads(self, configuration: EngineConfiguration, warm: WarmEngine) -> bool:
        """Run each of the configuration's request lists on `warm`, a running engine.

        Minimize and confirm any failure. Return whether the engine's logs can be deleted, which is
        False if a run neither passed nor failed.
        """
        if warm.built.cause:
            return self._record_failed_start(configuration, name_findings(self.workers, warm.built))
        with self._lock:
            self.statistics.engines += 1
        history: list[tuple[Requests, int]] = []
        for workload in configuration.workloads:
            result = name_findings(self.workers, warm.run(workload, fresh=not history))
            history.append((workload, result.steps))
            self._count(configuration.case, result)
            if not result.has_verdict:
                return False
            if result.failed:
                for finding in root_findings(result):
                    self._follow_up(configuration.case, history, finding, result, warm)
                # Reset the engine. Otherwise the same damage would be found again and blamed on a
                # later workload.
                history = []
                if not warm.forks and configuration.case.has_processes:
                    # Restarting a multi-process engine is too slow, so skip its other workloads.
                    break
            if self._elapsed() >= self.seconds and not configuration.is_required:
                break
        return True

    def _with_expectation(self, case: Case, result: Result) -> ResultWithExpectation:
        """Return the result with an `Expected` that lists the skips acceptable for a random case.

        It is a skip, not an error, if vLLM refuses the generated settings, or refuses a model that
        is not known to run on this release.
        """
        expected = expected_of_model(self.workers.installation.version, case.model)
        expected = replace(expected, is_generated=True, is_optional=case.has_architecture)
        return ResultWithExpectation(result, accepting_a_refused_model(expected))

    def _record_failed_start(self, configuration: EngineConfiguration, result: Result) -> bool:
        """Add an engine that did not start to the statistics, and follow up any findings.

        Settings that vLLM refuses count as a skip. Any other failure to start counts as one
        workload (list of requests) that was run. Return True if the engine's logs can be deleted,
        which is after a skip or a failure that vLLM caused. Raise InputError if the user's options
        are at fault.
        """
        case_result = self._with_expectation(configuration.case, result)
        cause = with_final_verdict(case_result).cause
        if cause == "bad-input":
            raise InputError(result.reason)
        with self._lock:
            self._workloads_assigned -= len(configuration.workloads)
            if cause == "not-applicable":
                self.statistics.others.append(case_result)
                return True
            self._workloads_assigned += 1
        self._count(configuration.case, result)
        for finding in result.findings:
            self._follow_up(
                configuration.case, [(configuration.case.requests, 0)], finding, result, None
            )
        return cause == "vllm"

    def _count(self, case: Case, result: Result) -> None:
        """Add one run's result to the statistics. Call `on_result` and `on_progress`."""
        with self._lock:
            self.on_result(case, result)
            self.statistics.workloads += 1
            self.statistics.conditions.update(result.edges)
            if result.passed:
                self.statistics.passed += 1
            elif result.failed:
                self.statistics.failed += 1
            else:
                self.statistics.others.append(self._with_expectation(case, result))
            self.statistics.seconds = self._elapsed()
            self.on_progress(self.statistics)

    def _is_worth_following_up(self, signature: Signature, requests: int) -> bool:
        """Return True if a failure with this many requests should be minimized and confirmed.

        A new failure should, unless a thread is already working on the same failure, or a known
        bug's patch has removed it. A duplicate of a stored failure should only if it has fewer
        requests, and the stored failure has more than _SMALL_ENOUGH requests or did not recur in a
        rerun.
        """
        if any(
            followed.explains(signature) for followed in self._in_follow_up + self._removed_by_a_fix
        ):
            return False
        return all(
            requests < len(known.case.requests)
            and (len(known.case.requests) > _SMALL_ENOUGH or not known.confirmed)
            for known in self.statistics.failures
            if known.signature.explains(signature)
        )

    def _follow_up(
        self,
        case: Case,
        history: list[tuple[Requests, int]],
        finding: Finding,
        result: Result,
        warm: WarmEngine | None,
    ) -> None:
        """Minimize the case behind a finding, confirm it in a new process, and store the failure.

        Do nothing for a duplicate of an earlier failure, unless it may give a smaller case.
        `history` holds each request list that the engine ran since its last reset, with its step
        count. `warm` is that engine, or None if it did not start, in which case nothing is
        minimized.
        """
        try:
            case = case.changed(requests=join_workloads(history))
        except ValueError:
            # The joined workloads exceed the limits of a case file, so keep only the last one.
            case = case.changed(requests=history[-1][0])
        failure = Failure(case, finding, result, False, self._elapsed())
        signature = failure.signature
        with self._lock:
            if not self._is_worth_following_up(signature, len(case.requests)):
                return
            self._in_follow_up.append(signature)
        try:
            smaller = self._minimize(case, history[-1][0], signature, warm) if warm else case
            replayed = run_with_follow_ups(
                self.workers, self.make_job("confirm", smaller), self.timeout
            ).result
            failure = after_replay(failure, smaller, replayed)
        finally:
            # Record the finding even if the search is interrupted.
            with self._lock:
                self._in_follow_up.remove(signature)
                if failure.finding.cured_by:
                    self._removed_by_a_fix.append(replace(failure.signature, bug=None))
                self._record(failure)

    def _minimize(self, case: Case, last: Requests, signature: Signature, warm: WarmEngine) -> Case:
        """Return the smallest case found within a time limit that still has this failure.

        `case` holds all requests since the engine's last reset, and `last` only the list of
        requests that failed. Smaller lists are tried on `warm`, the running engine.
        """
        deadline = time.monotonic() + _MINIMIZE_SECONDS

        def reproduces(result: Result) -> bool:
            return signature.found_in(name_findings(self.workers, result)) is not None

        def fails(requests: Requests) -> bool:
            return _is_valid(case, requests) and reproduces(warm.run(requests, fresh=True))

        def engine_fails(simpler: Case) -> bool:
            if time.monotonic() > deadline:
                return False
            job = self.make_job("shrink", simpler)
            return reproduces(run_job(self.workers, job, self.timeout).result)

        # Start from the failing workload alone if that reproduces the failure. Otherwise include
        # the workloads that ran before it.
        starts = [last] if last == case.requests else [last, case.requests]
        start = next(filter(fails, starts), None)
        if start is None:
            return case
        requests = minimize_requests(start, fails, lambda: time.monotonic() > deadline)
        case = case.changed(requests=requests)
        return minimize_engine(case, engine_fails) if self.minimizes_engine else case

    def _record(self, failure: Failure) -> None:
        """Add a failure to `statistics.failures`, replacing any duplicates of it.

        Do nothing if a stored duplicate is at least as good a reproduction. `_rank` decides that,
        and prefers a failure that recurred in a rerun and has few requests.
        """
        failures = self.statistics.failures
        duplicates = [known for known in failures if known.signature.explains(failure.signature)]
        if any(_rank(duplicate) <= _rank(failure) for duplicate in duplicates):
            return
        if failure.confirmed:
            duplicates += [
                known for known in failures if failure.signature.explains(known.signature)
            ]
        first = min(known.found_after for known in (failure, *duplicates))
        failures[:] = [known for known in failures if known not in duplicates]
        failures.append(replace(failure, found_after=first))
        if not duplicates:
            self.on_failure(failure)


def _rank(failure: Failure) -> tuple[bool, bool, int]:
    """Return a sort key that is lower for a better reproduction of a bug.

    A failure that recurred in a rerun comes first. Among equals, a failure comes later if it was
    attributed to a bug only because that bug's patch removed it. Fewer requests break any tie.
    """
    return not failure.confirmed, bool(failure.finding.cured_by), len(failure.case.requests)


def after_replay(failure: Failure, case: Case, replayed: Result) -> Failure:
    """Return the failure, updated with `replayed`, the result of rerunning `case` in a new process.

    If the rerun shows the same finding, the failure is marked as confirmed and takes `case` as its
    reproduction. If the rerun neither passed nor failed, it is kept in `unjudged_replay`.
    """
    if again := failure.signature.found_in(replayed):
        return Failure(case, again, replayed, True, failure.found_after)
    if replayed.has_verdict:
        return failure
    return replace(failure, unjudged_replay=replayed)
