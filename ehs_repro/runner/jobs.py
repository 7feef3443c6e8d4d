"""Runs a job in a worker process and returns a result, even if the worker crashes or hangs."""

import signal
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ..catalog.architectures import gpu_model_for
from ..formats.protocol import ADVANCING, DIED, DONE, RESULT, TRACE, Job, new_result
from ..results import Result
from . import endings
from .child import Child, EndedError, FloodError
from .workers import BrokenWorkerError, StoppedError, Workers


@dataclass(frozen=True)
class Outcome:
    """A job's result, and the lines that its worker printed for --trace."""

    result: Result
    trace: list[str]


def await_result(workers: Workers, child: Child, job: Job, timeout: float) -> Outcome:
    """Read the worker's output until its result is complete or `timeout` seconds have passed.

    If the worker crashes or hangs, return a result that says so. Normally a result counts only
    after the worker's final DONE line, so that a crash during shutdown is noticed. With
    `job.keep_warm` the worker keeps running, so its result counts as soon as it arrives.
    """
    started = last_progress = time.monotonic()
    lines: list[str] = []
    trace: list[str] = []
    result = None
    try:
        while (
            not (job.keep_warm and (lines or result))
            and (line := child.next_marked_line(started + timeout)) != DONE
        ):
            if line.startswith(RESULT.strip()):
                lines.append(line.removeprefix(RESULT))
            elif line.startswith(TRACE):
                trace.append(line)
            elif line.startswith(DIED):
                result = endings.died(job, int(line.removeprefix(DIED)), child.log)
            elif line == ADVANCING:
                last_progress = time.monotonic()
        result = result or _parse(job, lines)
    except (EndedError, FloodError, OSError) as error:
        silence, status = time.monotonic() - last_progress, child.close()
        if workers.stopped:
            raise StoppedError from None
        had_ended = isinstance(error, TimeoutError) and status not in (None, -signal.SIGKILL)
        if isinstance(error, EndedError) or had_ended:
            result = endings.died(job, status, child.log)
        elif isinstance(error, TimeoutError):
            result = endings.timed_out(job, timeout, silence)
        else:
            result = endings.cut_off(job, error)
    result.seconds = round(time.monotonic() - started, 2)
    result.device, result.log = workers.device, str(child.log)
    return Outcome(result, trace)


def _parse(job: Job, lines: list[str]) -> Result:
    """Parse the result that the worker printed, which must be the only item of `lines`.

    Return an error result that blames the harness if there is no line, more than one line, or a
    line that is not a valid result.
    """
    if len(lines) != 1:
        return new_result(
            job,
            "harness",
            f"A fault in the harness (ehs-repro): the case's process printed {len(lines)} result "
            "lines, not one.",
        )
    try:
        return Result.model_validate_json(lines[0])
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        return new_result(
            job,
            "harness",
            "A fault in the harness (ehs-repro): the case's process printed an invalid result: "
            f"{problem}.",
        )


def start_job(workers: Workers, job: Job) -> Child:
    """Create the job's folder, start a worker, and send it the job."""
    Path(job.directory).mkdir(parents=True)
    child = workers.start(Path(job.directory) / "vllm.log", gpu_model_for(job.case))
    child.send(job)
    return child


def not_started(job: Job, error: Exception) -> Result:
    """Return the result for a job whose worker could not be started."""
    if isinstance(error, BrokenWorkerError):
        return new_result(job, error.cause, str(error), missing=error.missing, log=str(error.log))
    reason = f"No process could be started for the case: {str(error) or 'it was killed'}."
    return new_result(job, "machine", reason)


def run_job(workers: Workers, job: Job, timeout: float) -> Outcome:
    """Run one case once in a new worker process, and return its result and trace lines."""
    try:
        child = start_job(workers, job)
    except (BrokenWorkerError, EndedError, OSError) as error:
        return Outcome(not_started(job, error), [])
    try:
        return await_result(workers, child, job, timeout)
    finally:
        child.close()
