"""What the controller and a worker say to each other.

A child reads one `Task` line on standard input. It prints READY once vLLM is imported,
one line with its answer, and DONE as its last act. A warm child instead answers its job,
and each `Workload` line after it, with one RESULT line, or with DIED and an exit status.
Either prints ADVANCING while its work is getting somewhere. One that the harness itself
keeps from starting, or from answering a question, prints BROKEN and what was raised.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..base_model import ValidatedModel
from ..cases import Case, Request, is_architecture_name, is_own_model
from ..policy import outcome
from ..results import Cause, Result

READY = "[EHS_REPRO_READY]"
RESULT = "[EHS_REPRO_RESULT] "
ARGUMENTS = "[EHS_REPRO_ARGUMENTS] "
SURVEY = "[EHS_REPRO_SURVEY] "
ADVANCING = "[EHS_REPRO_ADVANCING]"
DIED = "[EHS_REPRO_DIED] "
BROKEN = "[EHS_REPRO_BROKEN] "
DONE = "[EHS_REPRO_DONE]"
TRACE = "[EHS_REPRO] "
ALL_RESULTS = "[EHS_REPRO_ALL_RESULTS] "

ENGINE_FILE = "engine.json"
"""In a job's folder: the arguments that vLLM was given."""
JOB_FILE = "job.json"
PROMPTS_FILE = "prompts.json"
RIGHT_DRAFTS_FILE = "right-drafts.json"
MODEL_FILE = "reference.json"
"""Of an architecture: its class in Transformers, and how its config differs from the defaults."""

REFUSED = "vLLM refuses this by design: "
NO_GRAPHS = "With extraction, vLLM turns graphs off for this model."

Device = Literal["virtual", "cuda"]


class Connector(ValidatedModel):
    module: str
    name: str
    reader: str
    """`module:function`."""
    extra_config: dict[str, object] = {}
    import_paths: list[str] = []


class Job(ValidatedModel):
    task: Literal["case"] = "case"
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
    also_on_two_ranks: bool = False
    tolerance: float | None = None
    """For a connector that loses precision: a share of each vector's length."""
    late_stream: int | None = None
    """To play the other order of a race."""

    def follow_up(self, suffix: str, **fields: object) -> "Job":
        """Return the job for one more run, whose folder is this one's with a suffix."""
        return self.changed(directory=f"{self.directory}{suffix}", **fields)


class ParseJob(ValidatedModel):
    """Asks for `vllm serve` arguments as the target's own parser reads them."""

    task: Literal["parse"] = "parse"
    arguments: list[str]
    directory: str
    """The user's own, against which the path after --config is read."""


class ParsedArguments(ValidatedModel):
    given: dict[str, object] = {}
    """The engine arguments that differ from their defaults."""
    of_the_server: list[str] = []
    """The names of the others that do."""
    ignored: list[str] = []
    """What was written, and vLLM passes over without a word."""
    error: str | None = None


class SurveyJob(ValidatedModel):
    """Asks what the target knows of these models, or of all that support extraction."""

    task: Literal["survey"] = "survey"
    models: list[str] | None
    also: list[str] = []
    """With no `models`: more to ask about, if the target still has their names."""
    depth: int | None = None
    directory: str


class Surveyed(ValidatedModel):
    depth: int = 0
    window: int = 0
    """Both once it is shrunk."""
    cause: Cause | None = None
    reason: str = ""
    """Why it cannot be tried, if it cannot."""


class Survey(ValidatedModel):
    models: dict[str, Surveyed]
    drafters: list[str]


Task = Annotated[Job | ParseJob | SurveyJob, Field(discriminator="task")]


class Workload(ValidatedModel):
    requests: list[Request]
    fresh: bool = False
    """Start from the engine as it was built, not as the last workload left it."""


def new_result(job: Job, cause: Cause | None, reason: str, **observed: Any) -> Result:
    engine, lengths = job.case.engine, [request.prompt_len for request in job.case.requests]
    model = job.case.model
    stated: dict[str, Any] = {
        "model": model if is_own_model(model) or is_architecture_name(model) else None,
        "enforce_eager": engine.get("enforce_eager", False),
        "mask_padding": any(Path(patch).name == "mask_padding.py" for patch in job.patches),
        "prompt_lengths": lengths,
        "total_prompt_tokens": sum(lengths),
        "block_size": engine.get("block_size"),
        "num_gpu_blocks_override": engine.get("num_gpu_blocks_override"),
    }
    return Result(case=job.name, **stated | observed | outcome(cause, reason))
