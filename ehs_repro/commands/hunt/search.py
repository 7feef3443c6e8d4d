"""The hunt itself: run rounds on several engines at once, and follow up each new failure."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from ...cases import Case
from ...errors import InputError
from ...formats.protocol import Job
from ...formats.search_results import Bug, Tally
from ...results import Finding, Result
from ...runner.jobs import run_job
from ...runner.warm_engine import WarmEngine
from ...runner.workers import Workers
from ...trials.control import run_with_control
from .bugs import Signature, root_findings, same_kind, signature_of
from .generate import Round
from .shrink import Requests, joined, shrink_engine, shrink_requests

_SHRINK_SECONDS = 20
_SMALL_ENOUGH = 3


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
    on_bug: Callable[[Bug], None] = lambda bug: None
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._following: list[Signature] = []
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
                self.tally.refusals.total() > 100 or self.tally.errors.total() > 3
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
        if warm.built.verdict != "pass":
            return self._not_built(drawn, warm.built)
        with self._lock:
            self.tally.engines += 1
        history: list[tuple[Requests, int]] = []
        for workload in drawn.workloads:
            result = warm.run(workload, fresh=not history)
            history.append((workload, result.steps))
            self._count(drawn.case, result)
            if result.verdict == "error":
                return False
            if result.verdict == "fail":
                for finding in root_findings(result):
                    self._follow_up(drawn.case, history, finding, result, warm)
                history = []  # What it damaged would be found again, and blamed on another.
                if not warm.forks and drawn.case.has_processes:  # A fresh one costs too much.
                    break
            if self._elapsed() >= self.seconds and not drawn.is_required:
                break
        return True

    def _not_built(self, drawn: Round, result: Result) -> bool:
        is_unknown = drawn.case.has_architecture and result.verdict == "error"
        if result.bad_input and not (result.refused_keys or is_unknown):
            raise InputError(result.reason)
        with self._lock:
            self._dealt -= len(drawn.workloads)
            if result.verdict == "skip" or result.refused_keys or is_unknown:
                self.tally.refusals[result.reason] += 1
                return True
            self._dealt += 1
        self._count(drawn.case, result)
        for finding in result.findings:
            self._follow_up(drawn.case, [(drawn.case.requests, 0)], finding, result, None)
        return result.verdict != "error"

    def _count(self, case: Case, result: Result) -> None:
        with self._lock:
            self.on_result(case, result)
            self.tally.workloads += 1
            self.tally.failures += result.verdict == "fail"
            self.tally.edges.update(result.edges)
            if result.verdict == "error":
                self.tally.errors[f"{result.reason} (log: {result.log})"] += 1
            self.tally.seconds = self._elapsed()
            self.on_progress(self.tally)

    def _is_news(self, signature: Signature, requests: int) -> bool:
        """A known bug is worth another look only if this may give a better case for it."""
        if any(followed.explains(signature) for followed in self._following):
            return False
        return all(
            requests < len(bug.case.requests)
            and (len(bug.case.requests) > _SMALL_ENOUGH or not bug.confirmed)
            for bug in self.tally.bugs
            if signature_of(bug).explains(signature)
        )

    def _follow_up(
        self,
        case: Case,
        history: list[tuple[Requests, int]],
        finding: Finding,
        result: Result,
        warm: WarmEngine | None,
    ) -> None:
        signature, found_after = Signature.of(finding, result), self._elapsed()
        case = case.model_copy(update={"requests": joined(history)})
        with self._lock:
            if not self._is_news(signature, len(case.requests)):
                return
            self._following.append(signature)
        bug = Bug(case, finding, result, False, found_after)
        is_ours = False
        try:
            if warm:
                case = self._shrink(case, history[-1][0], finding, warm)
            job = self.make_job("confirm", case)
            replayed = run_with_control(self.workers, job, self.timeout).result
            if again := same_kind(finding, replayed):
                bug = Bug(case, again, replayed, True, found_after)
            is_ours = case.has_architecture and replayed.verdict == "error"
        finally:  # Even when interrupted, a finding is never dropped.
            with self._lock:
                self._following.remove(signature)
                if is_ours:
                    self.tally.refusals[replayed.reason] += 1
                else:
                    self._record(bug)

    def _shrink(self, case: Case, last: Requests, finding: Finding, warm: WarmEngine) -> Case:
        deadline = time.monotonic() + _SHRINK_SECONDS

        def fails(requests: Requests) -> bool:
            return (
                _is_valid(case, requests)
                and same_kind(finding, warm.run(requests, fresh=True)) is not None
            )

        def engine_fails(simpler: Case) -> bool:
            if time.monotonic() > deadline:
                return False
            job = self.make_job("shrink", simpler)
            return same_kind(finding, run_job(self.workers, job, self.timeout).result) is not None

        # Alone if that is enough, or else after what the engine had served before it.
        starts = [last] if last == case.requests else [last, case.requests]
        start = next(filter(fails, starts), None)
        if start is None:
            return case
        requests = shrink_requests(start, fails, lambda: time.monotonic() > deadline)
        case = case.model_copy(update={"requests": requests})
        return shrink_engine(case, engine_fails) if self.shrinks_engine else case

    def _record(self, bug: Bug) -> None:
        bugs = self.tally.bugs
        twins = [known for known in bugs if signature_of(known).explains(signature_of(bug))]
        rank = (not bug.confirmed, len(bug.case.requests))
        if any((not twin.confirmed, len(twin.case.requests)) <= rank for twin in twins):
            return
        if bug.confirmed:
            twins += [known for known in bugs if signature_of(bug).explains(signature_of(known))]
        first = min(known.found_after for known in (bug, *twins))
        bugs[:] = [known for known in bugs if known not in twins]
        bugs.append(replace(bug, found_after=first))
        if not twins:
            self.on_bug(bug)
