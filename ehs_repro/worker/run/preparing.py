"""What comes before a case's engine is built: its model, the patches, its folder and observers."""

import importlib.util
import json
import resource
import sys
from pathlib import Path

from ...errors import InputError
from ...formats.protocol import PROMPTS_FILE, Job
from ...virtual_gpu import Role, declare_role
from .. import observers
from ..compat import engine, hardware, hooks, own_parameters, registry, releases, v0_engine
from ..models.base import Model
from ..patching.applying import apply_patches
from ..process.subprocesses import in_a_fork
from ..references.assembling import EXPECTED
from ..references.factory import model_beyond_reach
from ..references.vllm_drafter import DrafterAlone
from . import remote_errors
from .drivers.client import Client
from .failing_storage import fail_storage


def for_this_engine(job: Job) -> Job:
    variant = job.case.variant("v0-engine") if v0_engine.is_target() else None
    return job.changed(case=variant or job.case)


def choose_model(job: Job) -> Model:
    case = job.case
    if case.has_architecture:
        registry.require_known(case.model)
    hardware.require_for(case)
    model = model_beyond_reach(case, job.tolerance)
    try:
        case.check_layers(model.num_layers)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    return model


def adapt_vllm(job: Job) -> None:
    if job.case.extracts:
        releases.learn_cache_layout()
    if job.connector:
        sys.path += job.connector.import_paths
        spec = importlib.util.find_spec(job.connector.module.partition(".")[0])
        if spec and spec.origin and spec.name != "vllm":
            declare_role(spec.origin, Role.INSTALLED_PLUGIN)
    apply_patches(job.patches)
    if job.case.used_cache:
        hooks.when_scheduler_is_built(hooks.Scheduler.shuffle_free_blocks)


def start_drafters_reference(job: Job, model: Model) -> None:
    """After the patches, as it is the same vLLM that has to agree with itself."""
    if not (drafter := model.drafter) or drafter.drafts.method == "ngram":
        return
    seeded = Path(job.directory, "drafter-parameters.safetensors")
    own_parameters.prepare_drafter(None if drafter.has_weights else seeded)
    arguments = engine.arguments_for_drafting_alone(model, Path(job.directory, "model"))
    drafter.alone = in_a_fork("alone.log", DrafterAlone, job.case, arguments, expected=EXPECTED)
    if job.case.ranks > 1 and not drafter.has_weights:  # Only one rank can seed them whole.
        drafter.round_alone([1, 2])


def open_storage(job: Job, model: Model) -> Client:
    prompts = model.prompts(job.case.requests, 0)  # It may refuse them.
    Path(job.directory, PROMPTS_FILE).write_text(json.dumps(prompts))
    storage = engine.storage_path(job)
    storage.mkdir()
    # Each running request holds a lock file open. `vllm serve` lifts this limit for itself.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if job.case.storage:
        fail_storage(storage, job.case.storage)
    return Client(storage, job.connector)


def watch(job: Job) -> None:
    if job.case.has_processes:
        remote_errors.relay_exceptions()
    if not v0_engine.is_target():
        observers.attach(job)
