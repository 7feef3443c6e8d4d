"""An engine with its observers, ready to play workloads and have them judged."""

import resource
import shutil
import sys
import traceback
from pathlib import Path

import torch

from ..cases import Request
from ..errors import InputError
from ..events import Event
from ..protocol import Job
from ..results import Result
from ..virtual_gpu.vllm import become
from . import blame, event_log, observers, progress
from .building import build
from .compat import engine, registry, releases, v0_engine
from .compat.preload import on_virtual_gpu
from .compat.requests import SteppedEngine
from .drivers.client import Client, Ticket
from .drivers.steps import play
from .judge.records import Files
from .judge.verdict import judge
from .models import model_for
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
            with progress.reported():
                self._set_up()
            self.is_ready = True
        except Exception as error:
            self._note(error)
        self._start_up = event_log.read()
        event_log.clear()
        self.built = self._result(self.job, Files())

    def _set_up(self) -> None:
        job, is_v0 = self.job, v0_engine.is_target()
        case = (is_v0 and job.case.variant("v0-engine")) or job.case
        if case.has_architecture:
            registry.require_known(case.model)
        self._model = model_for(case)
        try:
            case.check_layers(self._model.num_layers)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        releases.require_features(case, self._model)
        if self._model.card and on_virtual_gpu():
            become(self._model.card)
        if case.extracts:
            releases.learn_cache_layout()
        sys.path += job.connector.import_paths if job.connector else []
        apply_patches(job.patches)
        self._model.prompts(case.requests, 0)  # It may refuse them.
        self._storage = engine.storage_path(job)
        self._storage.mkdir()
        self._client = Client(self._storage, job.connector)
        if not is_v0:
            observers.attach(case, job.trace)
        self.job = job.model_copy(update={"case": case})
        self.job, built = build(self.job, self._model)
        self._engine = SteppedEngine(built, self._model.has_logits)

    def run(self, requests: list[Request] | None = None) -> Result:
        assert self._model, "only an engine that was built is given requests"
        case = self.job.case
        case = case.model_copy(update={"requests": requests}) if requests else case
        if self.job.serve:  # Every fork of this engine saves to one folder, under the same names.
            shutil.rmtree(self._storage)
            self._storage.mkdir()
            event_log.clear()
        first = len(self._served)
        prompts = self._model.prompts(case.requests, first)
        tickets = [
            Ticket(index, f"r{first + index}", request, prompt, self._model.as_input(prompt, request))
            for index, (request, prompt) in enumerate(zip(case.requests, prompts, strict=True))
        ]
        with progress.reported():
            files = self._play(tickets)
            result = self._result(self.job.model_copy(update={"case": case}), files)
        if self.job.serve:
            self._served += [
                self._model.continued(t.prompt, t.request.max_tokens, case.max_model_len)
                for t in tickets
            ]
        return result

    def _play(self, tickets: list[Ticket]) -> Files:
        died = False
        try:
            died = not play(self._engine, tickets, self._client)
        except Exception as error:
            died = True
            self._note(error)
        return self._client.collect(tickets, died) if self.job.case.extracts else Files()

    def _note(self, error: Exception) -> None:
        """Not through the log, which a full disk would not take."""
        traceback.print_exception(error)
        self._raised.append(blame.describe(error))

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
        return _with_environment(judged.result)


def _with_environment(result: Result) -> Result:
    environment = {
        "torch": str(torch.__version__),
        "cuda_runtime": torch.version.cuda,
        "device": "virtual" if on_virtual_gpu() else "cuda",
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    return result.model_copy(update=environment)
