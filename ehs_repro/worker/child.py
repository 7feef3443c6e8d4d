"""One child's life: read a job, run it, print what came of it."""

import faulthandler
import functools
import gc
import json
import os
import sys
import time

from ..formats.protocol import (
    ARGUMENTS,
    DIED,
    DONE,
    READY,
    RESULT,
    SURVEY,
    Job,
    ParseJob,
    SurveyJob,
    Workload,
)
from ..results import Result
from .case_runner import CaseRunner
from .compat.preload import on_virtual_gpu
from .processes import exit_after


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
    fields = json.loads(sys.stdin.readline())
    os.chdir(fields["directory"])
    if "arguments" in fields:
        from .compat.serve_arguments import parse

        _say(ARGUMENTS + parse(ParseJob(**fields).arguments).model_dump_json())
    elif "models" in fields:
        from .survey import survey

        _say(SURVEY + survey(SurveyJob(**fields)).model_dump_json())
    else:
        _run(Job(**fields))
    _say(DONE)


def _run(job: Job) -> None:
    started = time.monotonic()
    runner = CaseRunner(job)
    result = runner.built
    if runner.is_ready:
        if job.keep_warm:
            _answer(result)
            return _serve(runner)
        result = runner.run()
    _answer(result.model_copy(update={"seconds": round(time.monotonic() - started, 2)}))


def _next_workload() -> Workload | None:
    line = sys.stdin.readline()
    return Workload.model_validate_json(line) if line else None


def _serve(runner: CaseRunner) -> None:
    """Run workloads in forks of the engine as built, so that a fresh one costs a fork."""
    if runner.job.case.has_processes or not on_virtual_gpu():  # Neither survives a fork.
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
