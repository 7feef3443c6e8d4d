"""The result of a child that gave none. It is vLLM's failure only if something shows that."""

import re
import signal
from pathlib import Path

from ..formats.protocol import Job, new_result
from ..results import Cause, Finding, Kind, Result
from ..virtual_gpu import Origin, origin_of
from .child import MAX_OUTPUT_BYTES, FloodError

_LEAST_SILENCE_SECONDS = 3
_ENOUGH_SILENCE_SECONDS = 60
_BY_THE_MACHINE = (signal.SIGKILL, signal.SIGXFSZ, signal.SIGXCPU)
_CRASHED_IN = re.compile(r"Current thread .*\n((?:  File .*\n)+)")
_FILE = re.compile(r'File "(.*)", line')
_CAUSES: dict[Origin, Cause] = {
    Origin.HARNESS: "harness",
    Origin.VIRTUAL_GPU: "virtual-gpu",
    Origin.VLLM: "vllm",
}
_OF_A_CRASH: dict[Cause, str] = {
    "patch": "A fault in a patch: the process {how} in it.",
    "virtual-gpu": "A fault in the virtual GPU: a kernel {how}.",
    "harness": "A fault in the harness: the process {how}, and nothing shows that vLLM ended it.",
}


def _failed(job: Job, kind: Kind, message: str) -> Result:
    return new_result(job, "vllm", message, findings=[Finding(kind=kind, message=message)])


def _whose_crash(job: Job, log: Path) -> Cause:
    """By the innermost frame that is no library's, in the stack that a fatal signal prints."""
    stacks = _CRASHED_IN.findall(log.read_text(errors="replace"))
    for file in _FILE.findall(stacks[-1]) if stacks else ():
        if file in job.patches:
            return "patch"
        if cause := _CAUSES.get(origin_of(file)):
            return cause
    return "harness"


def died(job: Job, status: int | None, log: Path) -> Result:
    if status is None or status >= 0:
        how = "ended" if status is None else f"exited with status {status}"
        return new_result(job, "harness", _OF_A_CRASH["harness"].format(how=how))
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if -status in _BY_THE_MACHINE:
        why = ", as when memory runs out" if -status == signal.SIGKILL else ""
        return new_result(job, "machine", f"A limit of this machine: the process {how}{why}.")
    if (cause := _whose_crash(job, log)) != "vllm":
        return new_result(job, cause, _OF_A_CRASH[cause].format(how=how))
    return _failed(job, "crash", f"vLLM's process {how} before the case was done.")


def timed_out(job: Job, timeout: float, silence: float) -> Result:
    """`silence` is how long it had shown no progress."""
    if silence >= max(_LEAST_SILENCE_SECONDS, min(timeout / 2, _ENOUGH_SILENCE_SECONDS)):
        return _failed(job, "hang", f"vLLM hung: no result in {timeout:g} seconds.")
    limit = f"the time limit of {timeout:g} seconds"
    return new_result(job, "machine", f"The run was still advancing at {limit}; raise --timeout.")


def cut_off(job: Job, error: Exception) -> Result:
    if isinstance(error, FloodError):
        most = MAX_OUTPUT_BYTES >> 20
        reason = f"A limit of the harness: it stops a case for printing {most} MB."
        return new_result(job, "harness", reason)
    reason = f"A limit of this machine: the log cannot be written ({error})."
    return new_result(job, "machine", reason)
