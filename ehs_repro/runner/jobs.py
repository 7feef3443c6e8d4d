"""Runs a job in a child, and makes a result of whatever the child does."""

import signal
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ..catalog.architectures import card_for
from ..formats.protocol import ADVANCING, DIED, DONE, RESULT, TRACE, Job, new_result
from ..results import Result
from . import endings
from .child import Child, EndedError, FloodError
from .workers import BrokenWorkerError, StoppedError, Workers


@dataclass(frozen=True)
class Outcome:
    result: Result
    trace: list[str]


def await_result(workers: Workers, child: Child, job: Job, timeout: float) -> Outcome:
    """A case's result counts only once DONE has followed it. A warm engine's counts at once."""
    started = advanced = time.monotonic()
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
                advanced = time.monotonic()
        result = result or _parse(job, lines)
    except (EndedError, FloodError, OSError) as error:
        silence, status = time.monotonic() - advanced, child.close()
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
    if len(lines) != 1:
        return new_result(job, "harness", f"The child printed {len(lines)} result lines, not one.")
    try:
        return Result.model_validate_json(lines[0])
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        return new_result(job, "harness", f"The child's result line cannot be read: {problem}.")


def start_job(workers: Workers, job: Job) -> Child:
    Path(job.directory).mkdir(parents=True)
    child = workers.start(Path(job.directory) / "vllm.log", card_for(job.case))
    child.send(job)
    return child


def not_started(job: Job, error: Exception) -> Result:
    if isinstance(error, BrokenWorkerError):
        return new_result(job, error.cause, str(error), missing=error.missing, log=str(error.log))
    reason = f"No process could be started for the case: {str(error) or 'it was killed'}."
    return new_result(job, "machine", reason)


def run_job(workers: Workers, job: Job, timeout: float) -> Outcome:
    try:
        child = start_job(workers, job)
    except (BrokenWorkerError, EndedError, OSError) as error:
        return Outcome(not_started(job, error), [])
    try:
        return await_result(workers, child, job, timeout)
    finally:
        child.close()
