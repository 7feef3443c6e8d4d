"""What the controller and a worker say to each other.

A child reads one `Job` line on standard input. It prints READY once vLLM is imported,
one RESULT line for its case, and DONE as its last act. A serving child instead answers
its job, and each `Workload` line after it, with one RESULT line.
"""

import signal
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from .cases import Case, Request
from .results import Finding, Result, Verdict

READY = "[EHS_REPRO_READY]"
RESULT = "[EHS_REPRO_RESULT] "
ARGUMENTS = "[EHS_REPRO_ARGUMENTS] "
DONE = "[EHS_REPRO_DONE]"
TRACE = "[EHS_REPRO] "
ALL_RESULTS = "[EHS_REPRO_ALL_RESULTS] "

Device = Literal["virtual", "cuda"]


class Connector(BaseModel):
    module: str
    name: str
    reader: str
    """`module:function`."""
    extra_config: dict[str, object] = {}
    import_paths: list[str] = []


class Job(BaseModel):
    name: str
    case: Case
    directory: str
    patches: list[str] = []
    connector: Connector | None = None
    trace: bool = False
    serve: bool = False


class ParseJob(BaseModel):
    """Asks for `vllm serve` arguments as the target's own parser reads them."""

    arguments: list[str]
    directory: str
    """The user's own, against which the path after --config is read."""


class ParsedArguments(BaseModel):
    given: dict[str, object] = {}
    """The engine arguments that differ from their defaults."""
    error: str | None = None


class Workload(BaseModel):
    requests: list[Request]
    fresh: bool = False
    """Start from the engine as it was built, not as the last workload left it."""


def new_result(job: Job, verdict: Verdict, reason: str, **observed: Any) -> Result:
    engine, lengths = job.case.engine, [request.prompt_len for request in job.case.requests]
    stated: dict[str, Any] = {
        "enforce_eager": engine.get("enforce_eager", False),
        "mask_padding": any(Path(patch).name == "mask_padding.py" for patch in job.patches),
        "prompt_lengths": lengths,
        "total_prompt_tokens": sum(lengths),
        "block_size": engine.get("block_size"),
        "num_gpu_blocks_override": engine.get("num_gpu_blocks_override"),
    }
    return Result(case=job.name, verdict=verdict, reason=reason, **stated | observed)


def crash_finding(status: int | None) -> Finding:
    if status is None:
        how = "ended"
    elif status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    else:
        how = f"exited with status {status}"
    return Finding(kind="crash", message=f"vLLM's process {how} before the case was done.")
