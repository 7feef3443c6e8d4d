"""An engine with its observers and oracle, ready to run workloads."""

import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

from ..cases import Request
from ..protocol import Job
from ..results import Result
from .compat import engine, releases
from .compat import v0_engine as legacy
from .drivers.client import Reader
from .drivers.steps import play
from .judge import verdict
from .judge.oracle import Oracle
from .judge.records import RequestRecord, Run
from .models.reference import RECURRENT, reference_for
from .models.tokens import make_prompts

if not legacy.is_target():
    from .observers.cache import Sanitizer
    from .observers.recurrent import StateWatcher
    from .observers.schedule import ScheduleWatcher


def _apply_patches(paths: list[str]) -> None:
    for path in paths:
        try:
            runpy.run_path(path, run_name=f"ehs_repro_patch_{Path(path).stem}")
        except releases.UnsupportedError:
            raise
        except Exception as error:
            message = f"The patch {Path(path).name} raised {type(error).__name__}: {error}"
            raise verdict.PatchError(message) from error


class Bench:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.case = (legacy.is_target() and job.case.variant("v0-engine")) or job.case
        releases.require_features(self.case)
        if self.case.extracts:
            releases.learn_cache_layout()
        sys.path += job.connector.import_paths if job.connector else []
        _apply_patches(job.patches)
        self._storage = engine.storage_path(job)
        self._storage.mkdir()
        reader = Reader(self._storage, job.connector)
        self._reference = reference_for(self.case)
        self._engine = self._build()
        self._oracle = Oracle(self.case, self._reference, reader)
        self._served = 0
        self._observe()

    def _build(self) -> Any:
        while True:
            try:
                return engine.build(self.job, self.case, self._reference)
            except ValueError as error:
                variant = self.case.variant(releases.refusal_in(error) or "")
                if variant is None:
                    raise
                print(f"Trying the case's variant, because vLLM refused: {error}")
                self.case = variant

    def _observe(self) -> None:
        self._schedule: ScheduleWatcher | legacy.ScheduleWatcher
        self._states = None
        self._facts: dict[str, Any] = {"tolerance": self._reference.tolerance or None}
        if legacy.is_target():
            self._schedule = legacy.ScheduleWatcher(self._engine)
            config, runner = self._engine, "v0"
        else:
            self._schedule = ScheduleWatcher(self._engine)
            config = self._engine.vllm_config
            runner = releases.runner_name(releases.runner_of(self._engine))
            if self.case.extracts:
                Sanitizer(self._engine, self._schedule, self.job.trace)
            if self.case.model in RECURRENT:
                self._states = StateWatcher(self._engine, self._schedule)
        self._facts |= {
            "runner": runner,
            "block_size": config.cache_config.block_size,
            "enforce_eager": config.model_config.enforce_eager,
        }

    def _after_step(self) -> bool:
        if self._states:
            self._states.after_step()
        return self._schedule.end_step()

    def idle_result(self) -> Result:
        return verdict.ready(self.job, self.case, **self._facts)

    def run(self, requests: list[Request] | None = None) -> Result:
        case = self.case.model_copy(update={"requests": requests}) if requests else self.case
        if self.job.serve:  # Every fork of this engine saves to one folder, under the same names.
            shutil.rmtree(self._storage)
            self._storage.mkdir()
        prompts = make_prompts(case.requests, self._served, self._reference.echoes)
        self._schedule.run = run = Run(
            [
                RequestRecord(index, f"r{self._served + index}", request, prompt)
                for index, (request, prompt) in enumerate(zip(case.requests, prompts, strict=True))
            ]
        )
        self._served += len(prompts)
        try:
            play(self._engine, run, self._after_step)
            stalled = any(finding.kind == "hang" for finding in run.findings)
            judged = [] if stalled else self._oracle.judge(run)
        except Exception as error:
            return verdict.from_exception(self.job, error, case, run, **self._facts)
        return verdict.from_run(self.job, case, run, judged, **self._facts)
