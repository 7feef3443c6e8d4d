"""The main function of a worker's child process: read a job, run it and print the result."""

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


def _print_protocol_line(line: str) -> None:
    """Print a line on the real stdout, for the command-line process to parse."""
    sys.stdout.flush()
    # Start with a newline, in case vLLM's output ended in the middle of a line.
    print(f"\n{line}\n", end="", file=sys.__stdout__, flush=True)


def _answer(result: Result) -> None:
    _print_protocol_line(RESULT + result.model_dump_json())


def run_job() -> None:
    """Read one JSON task from stdin, carry it out, and print the answer on stdout.

    The task is to run a case, to parse `vllm serve` arguments or to look up architectures.
    """
    # After a crash, the controller reads the stack dump to decide whose code crashed.
    faulthandler.enable()
    _print_protocol_line(READY)
    # The controller sends a line only after the previous one is answered, so a buffered read never
    # consumes a later line.
    task = _TASK.validate_json(sys.stdin.readline())
    os.chdir(task.directory)
    redaction.remember_settings(task.model_dump())
    if isinstance(task, Job):
        _run(task)
    else:
        _print_protocol_line(_reply_to(task))
    _print_protocol_line(DONE)


def _reply_to(question: ParseJob | SurveyJob) -> str:
    """Parse `vllm serve` arguments or look up architectures, and return the line to print.

    If that raises an exception, the line describes the exception instead.
    """
    try:
        if isinstance(question, ParseJob):
            from ..compat.serve_arguments import parse

            return ARGUMENTS + parse(question).model_dump_json()
        from .survey import survey

        return SURVEY + survey(question).model_dump_json()
    except Exception as error:
        traceback.print_exception(error)
        return BROKEN + blame.describe_harness_error(error).model_dump_json()


def _run(job: Job) -> None:
    """Build the engine, run the case's requests, and print the result.

    With `job.keep_warm`, print the result of the build instead, and then run each list of requests
    that arrives on stdin.
    """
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
    """Run each workload (a list of requests) that arrives on stdin, and print its result.

    This continues until stdin closes. Where possible, workloads run in a fork of the newly built
    engine, so that resetting the engine costs only another fork.
    """
    # An engine with several processes or threads, or on a real GPU, does not survive a fork.
    if not (runner.job.engine_survives_a_fork and virtual_gpu.is_active()):
        while workload := _next_workload():
            _answer(runner.run(workload.requests))
        return
    # Without this, garbage collection in a fork would touch, and so copy, every page.
    gc.freeze()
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
            _print_protocol_line(f"{DIED}{status}")
        workload = Workload.model_validate_json(line) if line else _next_workload()


def _serve_until_fresh(runner: CaseRunner, first: Workload, hand_back: int) -> None:
    """Run `first` and later workloads from stdin in this fork, until one asks for a new engine.

    A workload is a list of requests. The one that asks for a new engine is not run here. It is
    written to the pipe `hand_back`, for the parent to run in a new fork.
    """
    _answer(runner.run(first.requests))
    while (workload := _next_workload()) and not workload.fresh:
        _answer(runner.run(workload.requests))
    if workload:
        with os.fdopen(hand_back, "w") as parent:
            print(workload.model_dump_json(), file=parent)
