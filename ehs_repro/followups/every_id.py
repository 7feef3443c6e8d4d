"""Tries an architecture with ids 0 to N: eager, in graphs and on two ranks. It is one result."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..cases import Case, Request
from ..catalog.architectures import reaching_past
from ..errors import NoVerdictError
from ..formats.protocol import NO_GRAPHS, Job, new_result
from ..results import Gap, IdState, Result
from ..runner.jobs import Outcome, not_started, run_job
from ..runner.questions import survey
from ..runner.workers import BrokenWorkerError, Workers
from .control import failed_control, failed_without_extraction
from .naming import named

_WORST_FIRST: list[IdState] = ["wrong", "crashes", "refused", "right"]
_GRAPHS: dict[str, Any] = {
    "enforce_eager": False,
    "compilation_config": {"cudagraph_capture_sizes": [4, 32]},
}
# Each rank costs as much as a whole run on one. An odd count of tokens does not split evenly.
_FOR_TWO_RANKS = [
    Request(prompt_len=3, max_tokens=2, include_output_tokens=True),
    Request(prompt_len=10),
]


class _UnjudgedRunError(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def _stopped(result: Result) -> IdState | None:
    """How the engine stopped, if it did before it had saved anything."""
    if result.skipped:
        return "refused"
    has_files = any(request.hidden_states_shape for request in result.requests)
    return "crashes" if result.failed and not has_files else None


@dataclass
class _Trial:
    workers: Workers
    job: Job
    window: int
    timeout: float
    spare: ThreadPoolExecutor | None
    """An idle core, on which graphs start before it is known that their ids work."""
    ahead: Future[Outcome] | None = None
    """Graphs with the ids that were last run eagerly, which are the only ones asked for."""
    states: dict[int, IdState] = field(default_factory=dict)
    told: list[tuple[str, Result]] = field(default_factory=list)
    """The runs that the states come from, each with the words that place it."""
    notes: list[str] = field(default_factory=list)
    is_controlled: bool = False

    def _job(self, ids: list[int], graphs: bool) -> Job:
        case: Case = self.job.case.changed(layers=ids)
        if graphs:  # A window too wide to shrink is too slow to pass twice.
            case.engine = case.engine | _GRAPHS
            case.needs = [*(need for need in case.needs if need != "past-windows"), "graph-replay"]
        else:
            case = reaching_past(self.window, case)
        name = f"{'graphs' if graphs else 'eager'}-{ids[0]}-{ids[-1]}"
        return self.job.follow_up(f"/{name}", case=case)

    def run(self, ids: list[int], graphs: bool = False, is_first: bool = False) -> Result:
        """If the first stops, the control waits, as a sound run with fewer ids will serve."""
        job = self._job(ids, graphs)
        if self.spare and not graphs:
            if self.ahead:
                self.ahead.cancel()
            in_graphs = self._job(ids, graphs=True)
            self.ahead = self.spare.submit(run_job, self.workers, in_graphs, self.timeout)
        started = self.ahead if graphs else None
        result = (started.result() if started else run_job(self.workers, job, self.timeout)).result
        if result.errored:
            raise _UnjudgedRunError(result)
        if not result.needs_control:
            self.is_controlled |= not _stopped(result)
        elif not (self.is_controlled or (is_first and _stopped(result))):
            if control := failed_control(self.workers, job, self.timeout):
                raise _UnjudgedRunError(control)
            self.is_controlled = True
        return result

    def try_two_ranks(self) -> None:
        """With the ids that are right on one, if any, so that what it finds is the ranks' own."""
        right = sorted(layer for layer, state in self.states.items() if state == "right")
        ids = right or sorted(self.states)[1:-1]
        case = self.job.case
        changes = {
            "layers": ids,
            "engine": case.engine | {"tensor_parallel_size": 2},
            "requests": _FOR_TWO_RANKS,
            "needs": ["tensor-ranks"],
            "variants": [each.changed(needs=None) for each in case.variants],
        }
        job = self.job.follow_up("/ranks", case=case.changed(**changes))
        result = run_job(self.workers, job, self.timeout).result
        if result.skipped or result.refused_keys == ["tensor_parallel_size"]:
            return self.notes.append(f"With two ranks, it was not run: {result.reason}")
        if result.needs_control:
            result = failed_without_extraction(self.workers, job, self.timeout) or result
        if result.cause == "reference":  # vLLM cannot split this model, with extraction or not.
            return self.notes.append(f"With two ranks, it has no verdict. {result.reason}")
        if not result.has_verdict:
            reason = f"On two ranks: {result.reason}"
            raise _UnjudgedRunError(result.changed(reason=reason))
        self.note(ids, result, "On two ranks")

    def note(self, ids: list[int], result: Result, where: str) -> None:
        wrong = {layer for request in result.requests for layer in request.wrong_layers}
        # A fault of the file as a whole, or of generation, is every id's.
        if result.failed and not wrong:
            wrong = set(ids)
        for layer in ids:
            state = _stopped(result) or ("wrong" if layer in wrong else "right")
            self.states[layer] = min(state, self.states.get(layer, state), key=_WORST_FIRST.index)
        self.told.append((where, named(self.workers, result)))

    def find_working_ids(self, depth: int) -> list[int]:
        """Ids 0 and N have capture code of their own, so either may stop the engine alone."""
        every = [*range(depth + 1)]
        tried: dict[tuple[int, ...], Result] = {}
        for left_out in ((), (depth,), (0,), (0, depth)):
            ids = [layer for layer in every if layer not in left_out]
            tried[left_out] = result = self.run(ids, is_first=not left_out)
            if not _stopped(result):
                self.note(ids, result, "Eager")
                for end in left_out:
                    only_it = tuple(other for other in left_out if other != end)
                    self.note([end], tried[only_it], f"With id {end}")
                return ids
        self.note(every, tried[0, depth], "With any id")
        return []

    def result(self) -> Result:
        failed = [(where, each) for where, each in self.told if each.failed]
        findings = [
            finding.changed(message=f"{where}: {finding.message}")
            for where, each in failed
            for finding in each.findings
        ]
        ran = [each for _, each in self.told]
        refusals = [(where, each) for where, each in self.told if each.skipped]
        notes = [f"{where}: {each.reason}" for where, each in refusals] + self.notes
        if any(NO_GRAPHS in each.notes for each in ran):
            notes.append(NO_GRAPHS)
        # The run that a reader should open first.
        shown = failed[0][1] if failed else ran[0]
        changes = {
            "ids": {str(layer): self.states[layer] for layer in sorted(self.states)},
            "findings": findings,
            "lacks": sorted({feature for each in ran for feature in each.lacks}),
            "reason": findings[0].message if findings else shown.reason,
            "notes": [*dict.fromkeys(shown.notes + notes)],
            "edges": sorted({edge for each in ran for edge in each.edges}),
            "peak_memory_mb": max(each.peak_memory_mb or 0 for each in ran),
        }
        return shown.changed(**changes)


def _try(workers: Workers, job: Job, timeout: float, spare: ThreadPoolExecutor | None) -> Result:
    try:
        (known,) = survey(workers, [job.case.model], timeout, job.case.depth).values()
    except BrokenWorkerError as error:
        return not_started(job, error)
    except NoVerdictError as error:
        return new_result(job, "harness", str(error))
    if known.cause:
        return new_result(job, known.cause, known.reason)
    trial = _Trial(workers, job, known.window, timeout, spare)
    try:
        if ids := trial.find_working_ids(known.depth):
            trial.note(ids, trial.run(ids, graphs=True), "In graphs")
        trial.try_two_ranks()
    except _UnjudgedRunError as error:
        if not any(each.failed for _, each in trial.told):
            return error.result
        assert error.result.cause
        gap = Gap(
            cause=error.result.cause, reason=f"One run gave no verdict. {error.result.reason}"
        )
        return trial.result().changed(gaps=[gap], missing=error.result.missing)
    return trial.result()


def try_every_id(workers: Workers, job: Job, timeout: float, has_spare_core: bool) -> Outcome:
    started = time.monotonic()
    with ThreadPoolExecutor(1) as spare:
        result = _try(workers, job, timeout, spare if has_spare_core else None)
        spare.shutdown(cancel_futures=True)
    result.seconds = round(time.monotonic() - max(started, workers.imported_at), 2)
    return Outcome(result, [])
