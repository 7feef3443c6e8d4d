"""An engine with its observers, ready to play workloads and have them judged."""

import functools
import os
import resource
import shutil
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ... import virtual_gpu
from ...cases import Case, Request
from ...errors import InputError
from ...formats.events import Event, Raised, RankStarted
from ...formats.protocol import Job, new_result
from ...results import Result
from .. import blame
from ..compat import hardware
from ..compat.engine import storage_path
from ..compat.releases import require_features
from ..compat.requests import SteppedEngine
from ..judge.records import Files
from ..judge.verdict import judge, judge_start
from ..models.base import Model
from ..process import event_log, progress, ranks
from . import preparing, remote_errors
from .building import build
from .drivers import draft_plan, steps
from .drivers.expected_outputs import Call, calls_for
from .soak import soak


class CaseRunner:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._model: Model | None = None
        self._engine: Any = None
        self._start_up: list[Event] = []
        self._count_served = 0
        self._served: list[list[int]] = []
        """The tokens of the requests of earlier workloads. A soak keeps only its last round's."""

    @property
    def has_engine(self) -> bool:
        return self._engine is not None

    def start(self) -> Result:
        """Builds the engine. It is a pass if that worked, or was refused as the case expects."""
        try:
            if self.job.case.has_processes:
                event_log.share_in(Path(self.job.directory))
            raised = self._build()
            self._start_up = [e for e in event_log.read() if not isinstance(e, RankStarted)]
            _clear_events(self.job.case)
            result = judge_start(self.job, self._model, self._start_up + raised)
        except Exception as error:
            result = self._broken_by(error)
        return self._with_environment(result)

    def run(self, requests: list[Request]) -> Result:
        case = self.job.case.changed(requests=requests)
        try:
            with self._watched():
                play = functools.partial(self._run, self.job.changed(case=case))
                result = soak(self._engine, play, case.soak, len(requests)) if case.soak else play()
        except Exception as error:
            result = self._broken_by(error)
        return self._with_environment(result)

    def _build(self) -> list[Event]:
        """What was raised, if anything."""
        try:
            with self._watched():
                self.job = job = preparing.for_this_engine(self.job)
                self._model = model = preparing.choose_model(job)
                require_features(job.case, model)
                preparing.adapt_vllm(job)
                preparing.start_drafters_reference(job, model)
                self._client = preparing.open_storage(job, model)
                preparing.watch(job)
                self.job, self._engine = build(job, model)
        except (Exception, SystemExit) as error:
            return [_noted(error)]
        return []

    def _run(self, job: Job) -> Result:
        model = self._model
        assert model, "only an engine that was built is given requests"
        if job.keep_warm or job.case.soak:
            self._forget_the_last_workload()
        calls = calls_for(job.case, model, self._count_served, storage_path(job))
        if model.drafter:
            draft_plan.write_plan(Path(job.directory), job.case, model, calls)
        got_to_the_end, raised = self._play(calls, model.has_logits)
        files = self._collect(calls, got_to_the_end)
        events = self._start_up + event_log.read() + raised
        judged = judge(job, model, events, files, self._served)
        if job.trace:
            print(*judged.trace, sep="\n", flush=True)
        if job.keep_warm or job.case.soak:
            self._count_served += len(job.case.requests)
            self._served = ([] if job.case.soak else self._served) + [
                model.continued(ticket.prompt, call.request.max_tokens, job.case.max_model_len)
                for call in calls
                for ticket in call.tickets[:: call.request.n]
            ]
        return judged.result

    def _forget_the_last_workload(self) -> None:
        """Every fork of this engine saves to one folder, under the same names."""
        for entry in list(os.scandir(storage_path(self.job))):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        _clear_events(self.job.case)

    def _play(self, calls: list[Call], with_logprobs: bool) -> tuple[bool, list[Event]]:
        """Whether the engine got to the end, and what was raised."""
        try:
            if self.job.case.uses_server:
                from .drivers import http

                return http.play(self._engine, calls, self._client, with_logprobs), []
            return steps.play(SteppedEngine(self._engine, with_logprobs), calls, self._client), []
        except (Exception, SystemExit) as error:
            return False, [_noted(error)]

    def _collect(self, calls: list[Call], got_to_the_end: bool) -> Files:
        case = self.job.case
        if not case.extracts:
            return Files()
        # With a failing storage, what a dead engine has left behind is the question.
        owes_nothing = not (got_to_the_end or case.storage)
        tickets = [ticket for call in calls for ticket in call.tickets]
        return self._client.collect(tickets, engine_died=owes_nothing)

    def _watched(self) -> AbstractContextManager[None]:
        if self.job.case.has_processes:
            return progress.reported(ranks.DeadlockWatch().are_busy)
        return progress.reported()

    def _broken_by(self, error: Exception) -> Result:
        """The result of an error outside the engine's work, which cannot be vLLM's failure."""
        traceback.print_exception(error)
        raised = blame.describe_ours(error)
        assert raised.owner != "storage"
        return new_result(self.job, raised.owner, raised.reason, missing=raised.missing)

    def _with_environment(self, result: Result) -> Result:
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        environment = {
            "torch": str(torch.__version__),
            "cuda_runtime": torch.version.cuda,
            "device": "virtual" if virtual_gpu.is_active() else "cuda",
            "card": hardware.card(),
            "peak_memory_mb": max(own, ranks.megabytes()) if self.job.case.has_processes else own,
        }
        return result.changed(**environment)


def _noted(error: BaseException) -> Raised:
    """The event for it, which does not go through the log, as a full disk would not take it."""
    traceback.print_exception(error)
    return (
        blame.describe(error)
        if isinstance(error, InputError)
        else remote_errors.first_cause(error)[0]
    )


def _clear_events(case: Case) -> None:
    """All but which ranks have started."""
    events = event_log.read() if case.has_processes else []
    event_log.clear()
    for event in events:
        if isinstance(event, RankStarted):
            event_log.emit(event)
