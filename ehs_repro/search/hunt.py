"""The hunt itself: run rounds on several engines at once, and follow up each new failure."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from ..cases import Case
from ..errors import InputError
from ..followups.naming import named
from ..followups.single import try_case
from ..formats.protocol import Job
from ..formats.search_results import Failure, Tally
from ..identity import Signature, root_findings
from ..policy import Tried, judged
from ..results import Finding, Result
from ..runner.jobs import run_job
from ..runner.warm_engine import WarmEngine
from ..runner.workers import Workers
from ..session.expectations import accepting_a_refused_model, expected_of_model
from .generate import Round
from .minimise import Requests, joined, shrink_engine, shrink_requests

_SHRINK_SECONDS = 20
_SMALL_ENOUGH = 3
_MOST_REFUSALS, _MOST_ERRORS = 100, 3
"""With no engine built by then, a hunt gives up."""


def _is_valid(case: Case, requests: Requests) -> bool:
    try:
        return bool(case.changed(requests=requests))
    except ValueError:
        return False


@dataclass
class Hunt:
    workers: Workers
    make_job: Callable[[str, Case], Job]
    rounds: Iterator[Round]
    seconds: float
    timeout: float
    most_workloads: int | None = None
    shrinks_engine: bool = True
    on_progress: Callable[[Tally], None] = lambda tally: None
    on_result: Callable[[Case, Result], None] = lambda case, result: None
    on_failure: Callable[[Failure], None] = lambda failure: None
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._following: list[Signature] = []
        self._cured: list[Signature] = []
        """Those that a fix has shown to be of a recorded bug."""
        self._started: float | None = None
        self._dealt = 0

    def run(self, lanes: int) -> None:
        with ThreadPoolExecutor(lanes) as pool:
            try:
                for lane in as_completed([pool.submit(self._lane) for _ in range(lanes)]):
                    lane.result()
            except BaseException:
                self.workers.stop()
                raise
            finally:
                self.tally.seconds = self._elapsed()

    def _elapsed(self) -> float:
        """The clock starts with the first engine, so that importing vLLM costs no search."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def _next_round(self) -> Round | None:
        with self._lock:
            left = None if self.most_workloads is None else self.most_workloads - self._dealt
            hopeless = not self.tally.engines and (
                len(self.tally.others) > _MOST_REFUSALS
                or self.tally.reasons("error").total() > _MOST_ERRORS
            )
            seconds_left = max(self.seconds - self._elapsed(), 0)
            drawn = next(each for each in self.rounds if each.seconds_to_start <= seconds_left)
            late = (
                self.tally.workloads and self._elapsed() >= self.seconds and not drawn.is_required
            )
            if left == 0 or hopeless or late:
                return None
            drawn = replace(drawn, workloads=drawn.workloads[:left])
            self._dealt += len(drawn.workloads)
            return drawn

    def _lane(self) -> None:
        while drawn := self._next_round():
            job = self.make_job("engine", drawn.case)
            with WarmEngine(self.workers, job, self.timeout) as warm:
                self._started = self._started or time.monotonic()
                sound = self._play(drawn, warm)
            if sound:  # A long hunt would otherwise fill the disk with logs.
                shutil.rmtree(job.directory, ignore_errors=True)

    def _play(self, drawn: Round, warm: WarmEngine) -> bool:
        """Whether the harness itself had no trouble."""
        if warm.built.cause:
            return self._not_built(drawn, named(self.workers, warm.built))
        with self._lock:
            self.tally.engines += 1
        history: list[tuple[Requests, int]] = []
        for workload in drawn.workloads:
            result = named(self.workers, warm.run(workload, fresh=not history))
            history.append((workload, result.steps))
            self._count(drawn.case, result)
            if not result.has_verdict:
                return False
            if result.failed:
                for finding in root_findings(result):
                    self._follow_up(drawn.case, history, finding, result, warm)
                history = []  # What it damaged would be found again, and blamed on another.
                if not warm.forks and drawn.case.has_processes:  # A fresh one costs too much.
                    break
            if self._elapsed() >= self.seconds and not drawn.is_required:
                break
        return True

    def _tried(self, case: Case, result: Result) -> Tried:
        expected = expected_of_model(self.workers.target.version, case.model)
        expected = replace(expected, is_generated=True, is_optional=case.has_architecture)
        return Tried(result, accepting_a_refused_model(expected))

    def _not_built(self, drawn: Round, result: Result) -> bool:
        tried = self._tried(drawn.case, result)
        cause = judged(tried).cause
        if cause == "bad-input":
            raise InputError(result.reason)
        with self._lock:
            self._dealt -= len(drawn.workloads)
            if cause == "not-applicable":
                self.tally.others.append(tried)
                return True
            self._dealt += 1
        self._count(drawn.case, result)
        for finding in result.findings:
            self._follow_up(drawn.case, [(drawn.case.requests, 0)], finding, result, None)
        return cause == "vllm"

    def _count(self, case: Case, result: Result) -> None:
        with self._lock:
            self.on_result(case, result)
            self.tally.workloads += 1
            self.tally.conditions.update(result.edges)
            if result.passed:
                self.tally.passed += 1
            elif result.failed:
                self.tally.failed += 1
            else:
                self.tally.others.append(self._tried(case, result))
            self.tally.seconds = self._elapsed()
            self.on_progress(self.tally)

    def _is_news(self, signature: Signature, requests: int) -> bool:
        """A known failure is worth another look only if this may give a better case for it."""
        if any(followed.explains(signature) for followed in self._following + self._cured):
            return False
        return all(
            requests < len(known.case.requests)
            and (len(known.case.requests) > _SMALL_ENOUGH or not known.confirmed)
            for known in self.tally.failures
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
        try:
            case = case.changed(requests=joined(history))
        except ValueError:  # Together, the workloads are past the limits of a case file.
            case = case.changed(requests=history[-1][0])
        failure = Failure(case, finding, result, False, self._elapsed())
        signature = failure.signature
        with self._lock:
            if not self._is_news(signature, len(case.requests)):
                return
            self._following.append(signature)
        try:
            smaller = self._shrink(case, history[-1][0], signature, warm) if warm else case
            replayed = try_case(
                self.workers, self.make_job("confirm", smaller), self.timeout
            ).result
            failure = after_replay(failure, smaller, replayed)
        finally:  # Even when interrupted, a finding is never dropped.
            with self._lock:
                self._following.remove(signature)
                if failure.finding.cured_by:
                    self._cured.append(replace(failure.signature, bug=None))
                self._record(failure)

    def _shrink(self, case: Case, last: Requests, signature: Signature, warm: WarmEngine) -> Case:
        deadline = time.monotonic() + _SHRINK_SECONDS

        def shows_it(result: Result) -> bool:
            return signature.found_in(named(self.workers, result)) is not None

        def fails(requests: Requests) -> bool:
            return _is_valid(case, requests) and shows_it(warm.run(requests, fresh=True))

        def engine_fails(simpler: Case) -> bool:
            if time.monotonic() > deadline:
                return False
            job = self.make_job("shrink", simpler)
            return shows_it(run_job(self.workers, job, self.timeout).result)

        # Alone if that is enough, or else after what the engine had served before it.
        starts = [last] if last == case.requests else [last, case.requests]
        start = next(filter(fails, starts), None)
        if start is None:
            return case
        requests = shrink_requests(start, fails, lambda: time.monotonic() > deadline)
        case = case.changed(requests=requests)
        return shrink_engine(case, engine_fails) if self.shrinks_engine else case

    def _record(self, failure: Failure) -> None:
        """Keeps it, in place of those that it is a better case for."""
        failures = self.tally.failures
        twins = [known for known in failures if known.signature.explains(failure.signature)]
        if any(_rank(twin) <= _rank(failure) for twin in twins):
            return
        if failure.confirmed:
            twins += [known for known in failures if failure.signature.explains(known.signature)]
        first = min(known.found_after for known in (failure, *twins))
        failures[:] = [known for known in failures if known not in twins]
        failures.append(replace(failure, found_after=first))
        if not twins:
            self.on_failure(failure)


def _rank(failure: Failure) -> tuple[bool, bool, int]:
    """The lower, the better it shows its bug."""
    return not failure.confirmed, bool(failure.finding.cured_by), len(failure.case.requests)


def after_replay(failure: Failure, case: Case, replayed: Result) -> Failure:
    """The failure, confirmed if a fresh run of the case has shown it again."""
    if again := failure.signature.found_in(replayed):
        return Failure(case, again, replayed, True, failure.found_after)
    if replayed.has_verdict:
        return failure
    return replace(failure, unjudged_replay=replayed)
