"""An engine with its observers, ready to play workloads and have them judged."""

import json
import resource
import shutil
import sys
import traceback
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from ..cases import Request
from ..errors import InputError
from ..formats.events import Event, RankStarted
from ..formats.protocol import PROMPTS_FILE, Job
from ..results import Result
from ..virtual_gpu.vllm import become
from . import blame, event_log, observers, progress, ranks
from .building import build
from .compat import engine, registry, releases, v0_engine
from .compat.preload import on_virtual_gpu
from .compat.requests import SteppedEngine
from .drivers import steps
from .drivers.client import Client
from .drivers.tickets import Call, calls_for
from .failing_storage import fail_storage
from .judge.records import Files
from .judge.verdict import judge
from .models import model_beyond_reach
from .models.base import Model
from .patching import apply_patches


class CaseRunner:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._model: Model | None = None
        self._served: list[list[int]] = []
        self._start_up: list[Event] = []
        self._raised: list[Event] = []
        event_log.open_in(Path(job.directory))
        self.is_ready = False
        try:
            with self._watched():
                self._set_up()
            self.is_ready = True
        except Exception as error:
            self._note(error)
        self.built = self._result(self.job, Files())
        self._start_up = [e for e in event_log.read() if not isinstance(e, RankStarted)]
        self._clear_events()

    def _clear_events(self) -> None:
        ranks_started = [event for event in event_log.read() if isinstance(event, RankStarted)]
        event_log.clear()
        for event in ranks_started:
            event_log.emit(event)

    def _watched(self) -> AbstractContextManager[None]:
        return progress.reported(
            ranks.DeadlockWatch().are_busy if self.job.case.has_processes else bool
        )

    def _set_up(self) -> None:
        job, is_v0 = self.job, v0_engine.is_target()
        case = (is_v0 and job.case.variant("v0-engine")) or job.case
        if case.has_architecture and case.model not in (job.recorded_skips or ()):
            registry.require_known(case.model)
        self._model = model_beyond_reach(case, job.tolerance)
        try:
            case.check_layers(self._model.num_layers)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        releases.require_features(case, self._model)
        if case.has_processes and not on_virtual_gpu():
            raise InputError(
                "Several processes need the virtual GPU: on a real one, vLLM spawns them."
            )
        if case.races and not on_virtual_gpu():
            raise InputError(
                "The race checker is a part of the virtual GPU; leave out --device cuda."
            )
        if self._model.card and on_virtual_gpu():
            become(self._model.card)
        if case.extracts:
            releases.learn_cache_layout()
        sys.path += job.connector.import_paths if job.connector else []
        apply_patches(job.patches)
        prompts = self._model.prompts(case.requests, 0)  # It may refuse them.
        Path(job.directory, PROMPTS_FILE).write_text(json.dumps(prompts))
        self._storage = engine.storage_path(job)
        self._storage.mkdir()
        self._client = Client(self._storage, job.connector)
        if case.storage:
            fail_storage(self._storage, case.storage)
        if case.has_processes:
            ranks.relay_exceptions()
        if not is_v0:
            observers.attach(case, job.trace, job.late_stream)
        self.job = job.model_copy(update={"case": case})
        self.job, self._engine = build(self.job, self._model)

    def run(self, requests: list[Request] | None = None) -> Result:
        assert self._model, "only an engine that was built is given requests"
        case = self.job.case
        case = case.model_copy(update={"requests": requests}) if requests else case
        if (
            self.job.keep_warm
        ):  # Every fork of this engine saves to one folder, under the same names.
            shutil.rmtree(self._storage)
            self._storage.mkdir()
            self._clear_events()
        calls = calls_for(case, self._model, len(self._served), self._storage)
        with self._watched():
            files = self._play(calls, self._model.has_logits)
            result = self._result(self.job.model_copy(update={"case": case}), files)
        if self.job.keep_warm:
            self._served += [
                self._model.continued(ticket.prompt, call.request.max_tokens, case.max_model_len)
                for call in calls
                for ticket in call.tickets[:: call.request.n]
            ]
        return result

    def _play(self, calls: list[Call], with_logprobs: bool) -> Files:
        died = True
        try:
            if self.job.case.uses_server:
                from .drivers import http

                died = not http.play(self._engine, calls, self._client, with_logprobs)
            else:
                died = not steps.play(
                    SteppedEngine(self._engine, with_logprobs), calls, self._client
                )
        except Exception as error:
            self._note(error)
        tickets = [ticket for call in calls for ticket in call.tickets]
        died &= not self.job.case.storage  # Then what it has left behind is the question.
        return self._client.collect(tickets, died) if self.job.case.extracts else Files()

    def _note(self, error: Exception) -> None:
        """Not through the log, which a full disk would not take."""
        traceback.print_exception(error)
        is_ours = isinstance(error, InputError)
        self._raised.append(blame.describe(error) if is_ours else ranks.first_cause(error)[0])

    def _result(self, job: Job, files: Files) -> Result:
        events = self._start_up + event_log.read() + self._raised
        self._raised = []
        try:
            judged = judge(job, self._model, events, files, self._served)
        except Exception as error:
            traceback.print_exception(error)
            judged = judge(job, None, [blame.describe(error)], files)
        for line in judged.trace if job.trace else ():
            print(line, flush=True)
        return _with_environment(judged.result, job.case.has_processes)


def _with_environment(result: Result, has_processes: bool) -> Result:
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    environment = {
        "torch": str(torch.__version__),
        "cuda_runtime": torch.version.cuda,
        "device": "virtual" if on_virtual_gpu() else "cuda",
        "peak_memory_mb": max(own, ranks.megabytes()) if has_processes else own,
    }
    return result.model_copy(update=environment)
