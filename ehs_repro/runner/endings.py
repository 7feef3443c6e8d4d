"""The result of a child that gave none: vLLM's failure only if nobody else can have caused it."""

import re
import signal
from pathlib import Path

from ..formats.protocol import Job, new_result
from ..results import Finding, Kind, Result
from .child import MAX_OUTPUT_BYTES, FloodError

_LEAST_SILENCE_SECONDS = 3
_ENOUGH_SILENCE_SECONDS = 60
_BY_THE_MACHINE = (signal.SIGKILL, signal.SIGXFSZ, signal.SIGXCPU)
_CRASHED_IN = re.compile(rb"Current thread .*\n((?:  File .*\n)+)")


def _failed(job: Job, kind: Kind, message: str) -> Result:
    return new_result(job, "fail", message, findings=[Finding(kind=kind, message=message)])


def died(job: Job, status: int | None, log: Path) -> Result:
    how = "ended" if status is None else f"exited with status {status}"
    if status is not None and status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if -status in _BY_THE_MACHINE:
            cause = ", as when memory runs out" * (-status == signal.SIGKILL)
            return new_result(job, "error", f"A limit of this machine: the process {how}{cause}.")
        stacks = _CRASHED_IN.findall(log.read_bytes())
        if stacks and b"/virtual_gpu/cuda/launches.py" in stacks[-1]:
            return new_result(job, "error", f"A fault in the virtual GPU: a kernel {how}.")
    return _failed(job, "crash", f"vLLM's process {how} before the case was done.")


def timed_out(job: Job, timeout: float, silence: float) -> Result:
    """`silence` is how long it had shown no progress."""
    if silence >= max(_LEAST_SILENCE_SECONDS, min(timeout / 2, _ENOUGH_SILENCE_SECONDS)):
        return _failed(job, "hang", f"vLLM hung: no result in {timeout:g} seconds.")
    limit = f"the time limit of {timeout:g} seconds"
    return new_result(job, "error", f"The run was still advancing at {limit}; raise --timeout.")


def cut_off(job: Job, error: Exception) -> Result:
    reason = f"A limit of this machine: the log cannot be written ({error})."
    if isinstance(error, FloodError):
        reason = (
            f"A limit of the harness: it stops a case for printing {MAX_OUTPUT_BYTES >> 20} MB."
        )
    return new_result(job, "error", reason)
