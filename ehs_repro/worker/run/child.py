"""One child's life: read a job, run it, print what came of it."""

import faulthandler
import functools
import gc
import os
import sys
import time
import traceback

from pydantic import TypeAdapter

from ... import virtual_gpu
from ...formats.protocol import (
    ARGUMENTS,
    BROKEN,
    DIED,
    DONE,
    READY,
    RESULT,
    SURVEY,
    Job,
    ParseJob,
    SurveyJob,
    Task,
    Workload,
)
from ...results import Result
from ...system import redaction
from .. import blame
from ..process.fork_server import exit_after
from .case_runner import CaseRunner

_TASK: TypeAdapter[Task] = TypeAdapter(Task)


def _say(line: str) -> None:
    sys.stdout.flush()
    # On a line of its own, whatever vLLM left unfinished.
    print(f"\n{line}\n", end="", file=sys.__stdout__, flush=True)


def _answer(result: Result) -> None:
    _say(RESULT + result.model_dump_json())


def run_job() -> None:
    faulthandler.enable()  # The controller tells by its stack whose crash it was.
    _say(READY)
    # The controller sends a line only once the last is answered, so no read runs ahead.
    task = _TASK.validate_json(sys.stdin.readline())
    os.chdir(task.directory)
    redaction.remember_settings(task.model_dump())
    if isinstance(task, Job):
        _run(task)
    else:
        _say(_reply_to(task))
    _say(DONE)


def _reply_to(question: ParseJob | SurveyJob) -> str:
    try:
        if isinstance(question, ParseJob):
            from ..compat.serve_arguments import parse

            return ARGUMENTS + parse(question.arguments).model_dump_json()
        from .survey import survey

        return SURVEY + survey(question).model_dump_json()
    except Exception as error:
        traceback.print_exception(error)
        return BROKEN + blame.describe_ours(error).model_dump_json()


def _run(job: Job) -> None:
    started = time.monotonic()
    runner = CaseRunner(job)
    result = runner.start()
    if result.passed and runner.has_engine:
        if job.keep_warm:
            _answer(result)
            return _serve(runner)
        result = runner.run(runner.job.case.requests)
    _answer(result.changed(seconds=round(time.monotonic() - started, 2)))


def _next_workload() -> Workload | None:
    line = sys.stdin.readline()
    return Workload.model_validate_json(line) if line else None


def _serve(runner: CaseRunner) -> None:
    """Run workloads in forks of the engine as built, so that a fresh one costs a fork."""
    if runner.job.case.has_processes or not virtual_gpu.is_active():  # Neither survives a fork.
        while workload := _next_workload():
            _answer(runner.run(workload.requests))
        return
    gc.freeze()  # A collection in a fork would touch, and so copy, every page.
    workload = _next_workload()
    while workload:
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            exit_after(functools.partial(_serve_until_fresh, runner, workload, writer))
        os.close(writer)
        with os.fdopen(reader) as handed_back:
            line = handed_back.readline()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if not line:
            _say(f"{DIED}{status}")
        workload = Workload.model_validate_json(line) if line else _next_workload()


def _serve_until_fresh(runner: CaseRunner, first: Workload, hand_back: int) -> None:
    _answer(runner.run(first.requests))
    while (workload := _next_workload()) and not workload.fresh:
        _answer(runner.run(workload.requests))
    if workload:
        with os.fdopen(hand_back, "w") as parent:
            print(workload.model_dump_json(), file=parent)
