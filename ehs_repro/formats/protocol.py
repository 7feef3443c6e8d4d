"""What the controller and a worker say to each other.

A child reads one `Job` line on standard input. It prints READY once vLLM is imported,
one RESULT line for its case, and DONE as its last act. A serving child instead answers
its job, and each `Workload` line after it, with one RESULT line, or with DIED and an
exit status. Either prints ADVANCING while its work is getting somewhere.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ..cases import Case, Request
from ..results import Result, Verdict

READY = "[EHS_REPRO_READY]"
RESULT = "[EHS_REPRO_RESULT] "
ARGUMENTS = "[EHS_REPRO_ARGUMENTS] "
SURVEY = "[EHS_REPRO_SURVEY] "
ADVANCING = "[EHS_REPRO_ADVANCING]"
DIED = "[EHS_REPRO_DIED] "
DONE = "[EHS_REPRO_DONE]"
TRACE = "[EHS_REPRO] "
ALL_RESULTS = "[EHS_REPRO_ALL_RESULTS] "

ENGINE_FILE = "engine.json"
"""In a job's folder: the arguments that vLLM was given."""
JOB_FILE = "job.json"
PROMPTS_FILE = "prompts.json"
MODEL_FILE = "reference.json"
"""Of an architecture: its class in Transformers, and how its config differs from the defaults."""

REFUSED = "vLLM refuses this by design: "
NO_GRAPHS = "With extraction, vLLM turns graphs off for this model."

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
    keep_warm: bool = False
    """Whether its engine stays, to run workload after workload."""
    every_id: bool = False
    """Whether the case is a template, to be tried with ids 0 to N, eager and in graphs."""
    tolerance: float | None = None
    """For a connector that loses precision: a share of each vector's length."""
    late_stream: int | None = None
    """To play the other order of a race."""
    recorded_skips: list[str] | None = None
    """The features that this release is known to lack, or None to accept any skip."""


class ParseJob(BaseModel):
    """Asks for `vllm serve` arguments as the target's own parser reads them."""

    arguments: list[str]
    directory: str
    """The user's own, against which the path after --config is read."""


class ParsedArguments(BaseModel):
    given: dict[str, object] = {}
    """The engine arguments that differ from their defaults."""
    error: str | None = None


class SurveyJob(BaseModel):
    """Asks what the target knows of these models, or of all that support extraction."""

    models: list[str] | None
    depth: int | None = None
    directory: str


class Surveyed(BaseModel):
    depth: int = 0
    """Once it is shrunk."""
    problem: str | None = None
    """Why it cannot be tried."""
    is_unknown: bool = False


class Survey(BaseModel):
    models: dict[str, Surveyed]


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
