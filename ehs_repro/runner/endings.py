"""Builds a case's result when its worker crashed, hung or was stopped before sending a result.

Such a result counts as a failure of vLLM only if there is evidence that vLLM caused it.
"""

import re
import signal
from pathlib import Path

from ..formats.protocol import Job, new_result
from ..results import Cause, Finding, Kind, Result
from ..virtual_gpu import Origin, origin_of
from .child import MAX_OUTPUT_BYTES, FloodError

_MIN_SILENCE_SECONDS = 3
_ENOUGH_SILENCE_SECONDS = 60
_RESOURCE_LIMIT_SIGNALS = (signal.SIGKILL, signal.SIGXFSZ, signal.SIGXCPU)
_CRASHED_IN = re.compile(r"Current thread .*\n((?:  File .*\n)+)")
_FILE = re.compile(r'File "(.*)", line')
_CAUSES: dict[Origin, Cause] = {
    Origin.HARNESS: "harness",
    Origin.VIRTUAL_GPU: "virtual-gpu",
    Origin.VLLM: "vllm",
}
_CRASH_MESSAGES: dict[Cause, str] = {
    "patch": "A fault in a patch: the case's process {how} while running the patch's code.",
    "virtual-gpu": (
        "A fault in the virtual GPU, not in vLLM: the case's process {how} while running "
        "ehs-repro's GPU emulation."
    ),
    "harness": (
        "A fault in the harness (ehs-repro): the case's process {how}, with no evidence that vLLM "
        "caused it."
    ),
}


def _failed(job: Job, kind: Kind, message: str) -> Result:
    return new_result(job, "vllm", message, findings=[Finding(kind=kind, message=message)])


def _cause_of_crash(job: Job, log: Path) -> Cause:
    """Return whose code crashed the worker: a patch, ehs-repro, its virtual GPU, or vLLM.

    The answer is the owner of the innermost frame in the last stack that faulthandler wrote to
    `log`, skipping frames of other libraries such as torch. If no frame has one of those owners,
    return "harness" (ehs-repro).
    """
    stacks = _CRASHED_IN.findall(log.read_text(errors="replace"))
    for file in _FILE.findall(stacks[-1]) if stacks else ():
        if file in job.patches:
            return "patch"
        if cause := _CAUSES.get(origin_of(file)):
            return cause
    return "harness"


def died(job: Job, status: int | None, log: Path) -> Result:
    """Return the result for a worker that exited early. A negative `status` is a signal.

    vLLM is blamed only if the stack dump in `log` shows a crash in its code. SIGKILL and the
    signals for resource limits are blamed on the machine.
    """
    if status is None or status >= 0:
        how = "ended" if status is None else f"exited with status {status}"
        return new_result(job, "harness", _CRASH_MESSAGES["harness"].format(how=how))
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if -status in _RESOURCE_LIMIT_SIGNALS:
        why = ", which often happens when memory runs out" if -status == signal.SIGKILL else ""
        return new_result(
            job, "machine", f"A limit of this machine: the case's process {how}{why}."
        )
    if (cause := _cause_of_crash(job, log)) != "vllm":
        return new_result(job, cause, _CRASH_MESSAGES[cause].format(how=how))
    return _failed(job, "crash", f"vLLM's process {how} before the case finished.")


def timed_out(job: Job, timeout: float, silence: float) -> Result:
    """Return the result for a job that reached its time limit.

    `silence` is the number of seconds since the worker last reported progress. If it is at least
    `timeout / 2`, clamped to between 3 and 60 seconds, vLLM counts as hung and the case fails.
    Otherwise the run was merely slow, and ends as an error.
    """
    if silence >= max(_MIN_SILENCE_SECONDS, min(timeout / 2, _ENOUGH_SILENCE_SECONDS)):
        return _failed(
            job,
            "hang",
            f"vLLM hung: it stopped making progress and gave no result in {timeout:g} seconds.",
        )
    limit = f"the time limit of {timeout:g} seconds"
    return new_result(
        job,
        "machine",
        f"The run was stopped at {limit} while still making progress; raise --timeout.",
    )


def cut_off(job: Job, error: Exception) -> Result:
    """Return the result for a job that was stopped because of its output.

    A FloodError means that the worker printed more than 64 MB. Any other `error` means that the log
    could not be written.
    """
    if isinstance(error, FloodError):
        most = MAX_OUTPUT_BYTES >> 20
        reason = f"A limit of ehs-repro: the case was stopped for printing more than {most} MB."
        return new_result(job, "harness", reason)
    reason = f"A limit of this machine: the log cannot be written ({error})."
    return new_result(job, "machine", reason)
