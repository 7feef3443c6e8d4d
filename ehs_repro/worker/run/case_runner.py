"""Builds a vLLM engine with monitoring hooks, runs a case's requests, and checks the output."""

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
from ...formats.events import Event, Raised, RankStarted, RunnerBuilt
from ...formats.protocol import Job, new_result
from ...results import Result
from .. import blame
from ..compat import hardware, v0_engine
from ..compat.engine import storage_path
from ..compat.releases import require_features
from ..compat.requests import SteppedEngine, require_request_features
from ..judge.exporting import export_states
from ..judge.records import Files
from ..judge.verdict import judge, judge_start
from ..models.base import Model
from ..process import event_log, progress, ranks
from . import preparing, remote_errors
from .building import build
from .drivers import draft_plan, steps
from .drivers.adapters import Adapters
from .drivers.expected_outputs import Call, calls_for
from .drivers.vllm_reader import check_vllm_reader
from .soak import soak


class CaseRunner:
    """Runs one case. Call `start` to build the engine, and then `run` for each list of requests."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._model: Model | None = None
        self._engine: Any = None
        self._start_up: list[Event] = []
        self._count_served = 0
        self._served: list[list[int]] = []
        """The token sequences of earlier requests. If the case repeats, only the latest ones."""

    @property
    def has_engine(self) -> bool:
        return self._engine is not None

    def start(self) -> Result:
        """Build the engine, and return the result of doing so.

        The result is a pass if the engine was built, or if vLLM refused in the way that the case
        expects. `has_engine` distinguishes the two.
        """
        try:
            preparing.prepare_processes(self.job)
            raised = self._build()
            self._start_up = [e for e in event_log.read() if not isinstance(e, RankStarted)]
            _clear_events(self.job.case)
            result = judge_start(self.job, self._model, self._start_up + raised)
            if result.passed and self.has_engine:
                result = self._unobserved_ranks_result() or result
        except Exception as error:
            result = self._error_result(error)
        return self._with_environment(result)

    def run(self, requests: list[Request]) -> Result:
        """Run the requests on the engine, check the output, and return the result.

        If the case sets `soak`, the requests are repeated that many times and leaks are reported
        too.
        """
        case = self.job.case.changed(requests=requests)
        try:
            with self._monitored():
                run_once = functools.partial(self._run, self.job.changed(case=case))
                result = (
                    soak(self._engine, run_once, case.soak, len(requests))
                    if case.soak
                    else run_once()
                )
        except Exception as error:
            result = self._error_result(error)
        return self._with_environment(result)

    def _build(self) -> list[Event]:
        """Build the model and the engine. Return [] on success, or [the exception as an event]."""
        try:
            with self._monitored(), ranks.removing_semaphores():
                self.job = job = preparing.for_this_engine(self.job)
                self._model = model = preparing.choose_model(job)
                require_features(job.case, model)
                require_request_features(job.case)
                preparing.adapt_vllm(job)
                preparing.start_drafter_reference(job, model)
                self._client = preparing.open_storage(job, model)
                self._adapters = Adapters(model, Path(job.directory, "adapters"))
                preparing.attach_observers(job)
                self.job, self._engine = build(job, model)
                if job.case.uses_server and self._engine.has_locks_turned_off:
                    self._client.expect_no_locks()
        except (Exception, SystemExit) as error:
            return [_exception_event(error)]
        return []

    def _unobserved_ranks_result(self) -> Result | None:
        """Return a result with no verdict if the observers did not load in every rank, else None.

        Such a rank may lack the patches too, and its faults would go unseen.
        """
        observed = {event.pid for event in self._start_up if isinstance(event, RunnerBuilt)}
        if len(observed) >= self.job.case.ranks:
            return None
        reason = (
            f"A fault in the harness (ehs-repro): it observed only {len(observed)} of vLLM's "
            f"{self.job.case.ranks} ranks, so it cannot say whether vLLM is correct. Upgrade "
            "ehs-repro, or report this to its maintainers."
        )
        return new_result(self.job, "no-evidence", reason)

    def _run(self, job: Job) -> Result:
        """Send the job's requests once, and check the replies, saved files and logged events."""
        model = self._model
        assert model, "start() must build the engine before run() is called"
        if job.keep_warm or job.case.soak:
            self._clear_previous_workload()
        calls = calls_for(job.case, model, self._count_served, storage_path(job))
        if model.drafter:
            draft_plan.write_plan(Path(job.directory), job.case, model, calls)
        engine_finished, raised = self._send_calls(calls, model.has_logits)
        files = self._collect(calls, engine_finished)
        events = self._start_up + event_log.read() + raised
        if job.exports_states and (exported := export_states(job, events, files)):
            return exported
        judged = judge(job, model, events, files, self._served)
        if job.trace:
            print(*judged.trace, sep="\n", flush=True)
        if job.keep_warm or job.case.soak:
            self._count_served += len(job.case.requests)
            self._served = ([] if job.case.soak else self._served) + [
                model.prompt_with_output(expected.prompt, call.request, job.case.max_model_len)
                for call in calls
                for expected in call.outputs[:: call.request.n]
            ]
        return judged.result

    def _clear_previous_workload(self) -> None:
        """Delete the previous workload's files and events.

        All forks of this engine save to the same folder and use the same file names.
        """
        for entry in list(os.scandir(storage_path(self.job))):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        _clear_events(self.job.case)

    def _send_calls(self, calls: list[Call], with_logprobs: bool) -> tuple[bool, list[Event]]:
        """Send the API calls, and return (whether the engine finished them, exception events).

        The first item is False if the engine stalled or raised. The list holds one event if it
        raised, and is otherwise empty.
        """
        engine, client, adapters = self._engine, self._client, self._adapters
        try:
            if self.job.case.invariants and self.job.case.extracts:
                check_vllm_reader(Path(self.job.directory))
            if self.job.case.uses_server:
                from .drivers import http

                return http.run_requests(engine, calls, client, adapters, with_logprobs), []
            stepped = SteppedEngine(engine, with_logprobs)
            free_before = stepped.free_blocks() if self._must_free_blocks() else None
            finished = steps.run_requests(stepped, calls, client, adapters)
            if finished and free_before is not None:
                checked = calls if self.job.case.invariants else []
                names = {expected.name for call in checked for expected in call.outputs}
                steps.check_nothing_is_retained(stepped, free_before, names)
            return finished, []
        except (Exception, SystemExit) as error:
            return False, [_exception_event(error)]

    def _must_free_blocks(self) -> bool:
        """Return True if the engine must free every KV cache block once its requests finish.

        A connector other than vLLM's extraction connector may keep blocks for as long as it needs
        them, unless the case asks for invariants. Any connector may keep them while the race
        checker delays its stream. A soak measures the blocks itself.
        """
        job = self.job
        may_keep = job.connector or (job.adds_a_connector and not job.case.invariants)
        is_delayed = job.late_stream is not None
        return not (may_keep or is_delayed or job.case.soak or v0_engine.is_in_use())

    def _collect(self, calls: list[Call], engine_finished: bool) -> Files:
        """Read the hidden states that were saved for the API calls, if the case extracts any."""
        case = self.job.case
        if not case.extracts:
            return Files()
        # After an engine failure, only the files already delivered are read. A case with failing
        # storage is different: it tests exactly what a dead engine leaves behind.
        engine_died = not (engine_finished or case.storage)
        outputs = [expected for call in calls for expected in call.outputs]
        return self._client.collect(outputs, engine_died=engine_died)

    def _monitored(self) -> AbstractContextManager[None]:
        """Return a context that sends heartbeats and, with several processes, detects deadlocks."""
        if self.job.case.has_processes:
            return progress.heartbeat(ranks.DeadlockWatch().are_busy)
        return progress.heartbeat()

    def _error_result(self, error: Exception) -> Result:
        """Return the result for an exception in ehs-repro's own steps, which never blames vLLM."""
        traceback.print_exception(error)
        raised = blame.describe_harness_error(error)
        assert raised.owner != "storage"
        return new_result(self.job, raised.owner, raised.reason, missing=raised.missing)

    def _with_environment(self, result: Result) -> Result:
        """Add the torch and CUDA versions, the device and the peak memory use to a result."""
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        return result.changed(
            torch=str(torch.__version__),
            cuda_runtime=torch.version.cuda,
            device="virtual" if virtual_gpu.is_active() else "cuda",
            card=hardware.gpu_model(),
            peak_memory_mb=max(own, ranks.megabytes()) if self.job.case.has_processes else own,
        )


def _exception_event(error: BaseException) -> Raised:
    """Print an exception's traceback, and return an event that describes its root cause.

    The event bypasses the event log, because the log cannot be written when the disk is full.
    """
    traceback.print_exception(error)
    return (
        blame.describe(error)
        if isinstance(error, InputError)
        else remote_errors.first_cause(error)[0]
    )


def _clear_events(case: Case) -> None:
    """Clear the event log, but keep the RankStarted events, which give each rank's pid."""
    events = event_log.read() if case.has_processes else []
    event_log.clear()
    for event in events:
        if isinstance(event, RankStarted):
            event_log.emit(event)
