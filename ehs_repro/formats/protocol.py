"""The line protocol between ehs-repro's main process and a worker process, which imports vLLM.

A worker reads one JSON `Task` line from standard input. It prints READY once vLLM is imported, then
one line with its answer, and DONE just before it exits.

A worker whose job has `keep_warm` set keeps its engine running. It answers the job, and each
`Workload` line that follows, with one RESULT line, or with DIED and an exit status.

Any worker prints ADVANCING while it makes progress. If an error in ehs-repro prevents a worker from
starting or from answering a query, the worker prints BROKEN and the exception.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..base_model import ValidatedModel
from ..cases import AUTO, BLOCK_SIZE, Case, Request, is_architecture_name, is_own_model
from ..policy import outcome
from ..results import Cause, Result
from .events import Raised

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
"""The file in a job's folder that holds the engine arguments passed to vLLM."""
JOB_FILE = "job.json"
PROMPTS_FILE = "prompts.json"
CHANGES_FILE = "changed-arguments.json"
"""The file in a job's folder that maps each changed `vllm serve` argument to [user's, ours]."""
RIGHT_DRAFTS_FILE = "right-drafts.json"
STATES_FILE = "states.json"
"""The file in a job's folder that holds one prompt's hidden states, as a list for each token."""
MODEL_FILE = "reference.json"
"""The file in a job's folder that holds the model's Transformers class and config overrides."""

REFUSED = "vLLM refuses this by design: "
NO_GRAPHS = "vLLM disables CUDA graphs for this model when it extracts hidden states."

Device = Literal["virtual", "cuda"]


class Connector(ValidatedModel):
    """A KV connector to test instead of vLLM's extraction connector: class `name` in `module`."""

    module: str
    name: str
    reader: str
    """The function that reads a request's saved hidden states back, as `module:function`."""
    extra_config: dict[str, object] = {}
    import_paths: list[str] = []
    uses_mooncake: bool = False
    """Whether ehs-repro must start a Mooncake store for the connector and its reader."""
    rounds_to: Literal["bfloat16", "fp8"] | None = None
    """The type to which the connector converts hidden states by design, if any."""


class Job(ValidatedModel):
    """A task that runs one case and keeps its logs and saved files in `directory`."""

    task: Literal["case"] = "case"
    name: str
    case: Case
    directory: str
    patches: list[str] = []
    connector: Connector | None = None
    trace: bool = False
    keep_warm: bool = False
    """Whether the engine keeps running, so that it can serve further workloads."""
    every_id: bool = False
    """Whether to test that every layer id of the model, 0 to N, is saved correctly.

    The case is then a template for several runs, in eager mode and with CUDA graphs.
    """
    measures_final_state: bool = False
    """Whether the result says how the model's logits follow from its last layer id."""
    exports_states: bool = False
    """Whether to write STATES_FILE, in place of comparing the run with expected values."""
    also_on_two_ranks: bool = False
    """Whether a case that passes is run again with tensor_parallel_size=2."""
    model_is_known_to_work: bool = False
    """Whether this very case has passed before, so that its scaled-down model needs no control."""
    tolerance: float | None = None
    """For a lossy connector: the largest allowed error of a vector, relative to its norm."""
    late_stream: int | None = None
    """The CUDA stream to delay, so that two accesses that raced in an earlier run swap order."""

    @property
    def adds_a_connector(self) -> bool:
        """Whether vLLM runs a KV connector other than the one that saves hidden states."""
        return bool(self.case.connector or self.case.engine.get("kv_offloading_size"))

    @property
    def uses_mooncake(self) -> bool:
        """Whether one of the job's connectors needs a Mooncake store."""
        added, saving = self.case.connector, self.connector if self.case.extracts else None
        is_added = added and added.name == "MooncakeStoreConnector"
        return bool(is_added or (saving and saving.uses_mooncake))

    @property
    def engine_survives_a_fork(self) -> bool:
        """Whether a fork of the process that built the engine can use it, on the virtual GPU.

        A fork has none of its parent's threads, such as a connector's, and shares its parent's
        other processes and mapped files.
        """
        return not (self.case.has_processes or self.adds_a_connector or self.uses_mooncake)

    def follow_up(self, suffix: str, **fields: object) -> "Job":
        """Return a copy of this job with `fields` changed and `suffix` added to its directory."""
        return self.changed(directory=f"{self.directory}{suffix}", **fields)


class ParseJob(ValidatedModel):
    """A task that parses `vllm serve` arguments with the parser of the vLLM under test."""

    task: Literal["parse"] = "parse"
    arguments: list[str]
    directory: str
    """The user's working directory, against which a relative --config path is resolved."""
    config_folders: dict[str, str] = {}
    """The folders with the config.json of the `model` and of the `drafter`, where known.

    If the model's is given, vLLM also validates the arguments against those configs.
    """
    variables: list[str] = []
    """The names of the environment variables that the user set, which vLLM may refuse too."""


class ParsedArguments(ValidatedModel):
    """The result of parsing `vllm serve` arguments with vLLM's parser, or the parser's `error`."""

    given: dict[str, object] = {}
    """The engine arguments that differ from their defaults."""
    server_arguments: dict[str, object] = {}
    """The other arguments that differ from their defaults."""
    ignored: list[str] = []
    """The arguments that the user gave and that vLLM silently ignores."""
    default_block_size: int = BLOCK_SIZE
    """The KV cache block size that this vLLM uses unless a backend or --block-size sets another."""
    error: str | None = None
    refusal: Raised | None = None
    """The exception with which vLLM rejected the arguments for the real config, if it did."""
    not_validated: str | None = None
    """Why the arguments could not be validated against the real config, if so."""


class SurveyJob(ValidatedModel):
    """A task that asks, for each of `models`, whether it can be tested and with how many layers.

    `models` holds architecture names or paths of config.json files. If it is None, the task covers
    every architecture for which the vLLM under test supports hidden-state extraction.
    """

    task: Literal["survey"] = "survey"
    models: list[str] | None
    also: list[str] = []
    """If `models` is None: more architectures to include, provided that vLLM still has them."""
    depth: int | None = None
    """The minimum number of layers for each scaled-down model, if any."""
    directory: str


class Surveyed(ValidatedModel):
    """The size of one architecture's scaled-down test model, or the reason why it cannot be run."""

    depth: int = 0
    """The number of layers in the scaled-down model."""
    window: int = 0
    """The scaled-down model's `sliding_window_size`, or 0 if it has none."""
    takes_images: bool = False
    """Whether ehs-repro can put an image in a prompt for this architecture."""
    cause: Cause | None = None
    reason: str = ""
    """Why the architecture cannot be run, if `cause` is set."""


class Survey(ValidatedModel):
    """The answer to a `SurveyJob`: an entry for each architecture, and the drafters' names."""

    models: dict[str, Surveyed]
    drafters: list[str]


Task = Annotated[Job | ParseJob | SurveyJob, Field(discriminator="task")]


class Workload(ValidatedModel):
    """More requests for a worker that has kept its engine running."""

    requests: list[Request]
    fresh: bool = False
    """Whether to start from the newly built engine, not from the state the last workload left."""


def new_result(job: Job, cause: Cause | None, reason: str, **observed: Any) -> Result:
    """Build a job's result. `cause` says why the job did not pass, and is None for a pass.

    The verdict (pass, fail, skip or error) follows from `cause`, and `reason` explains it to the
    user. Fields such as the model and the block size are copied from the job's case, unless
    `observed` gives the values that the run really used.
    """
    engine, lengths = job.case.engine, [request.prompt_len for request in job.case.requests]
    model = job.case.model
    stated: dict[str, Any] = {
        "model": model if is_own_model(model) or is_architecture_name(model) else None,
        "enforce_eager": engine.get("enforce_eager", False),
        "mask_padding": any(Path(patch).name == "mask_padding.py" for patch in job.patches),
        "prompt_lengths": lengths,
        "total_prompt_tokens": sum(lengths),
        "block_size": None if engine.get("block_size") == AUTO else engine.get("block_size"),
        "num_gpu_blocks_override": engine.get("num_gpu_blocks_override"),
    }
    return Result(case=job.name, **stated | observed | outcome(cause, reason))
