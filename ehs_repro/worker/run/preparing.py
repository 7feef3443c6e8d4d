"""Prepares for an engine build: the model, the patches, the output folder and monitoring hooks.

Every change to vLLM goes through `inheritance`, so that spawned processes get it as forks do.
"""

import faulthandler
import json
import os
import resource
from pathlib import Path

from ...errors import InputError
from ...formats.protocol import PROMPTS_FILE, Job
from ...system import redaction, shared_memory
from ...system.variable_names import SCRATCH_VARIABLE
from .. import observers
from ..compat import engine, hardware, hooks, own_parameters, registry, releases, v0_engine
from ..compat.preload import import_vllm
from ..models.base import Model
from ..patching.applying import apply_patches
from ..process import event_log, inheritance
from ..process.subprocesses import in_a_fork
from ..references.assembling import EXPECTED_ERRORS
from ..references.factory import isolated_model
from ..references.vllm_drafter import DrafterReference
from . import connector_setup, remote_errors
from .drivers.client import Client
from .failing_storage import fail_storage


def prepare_processes(job: Job) -> None:
    """Choose how vLLM starts its processes, and share the event log with them.

    A spawned process also repeats what this worker did when it started, such as importing vLLM.
    """
    connector_setup.isolate(job)
    inheritance.choose_start_method()
    inheritance.repeat_when_spawned(faulthandler.enable)
    inheritance.repeat_when_spawned(redaction.remember_environment)
    inheritance.repeat_when_spawned(redaction.remember_settings, job.model_dump())
    if job.case.has_processes:
        inheritance.set_up(event_log.share_in, Path(job.directory))
    segments = Path(os.environ[SCRATCH_VARIABLE], "shared")
    inheritance.repeat_when_spawned(shared_memory.keep_in, segments)
    inheritance.repeat_when_spawned(import_vllm)


def for_this_engine(job: Job) -> Job:
    """Return the job adapted to the engine generation (V0 or V1) of the vLLM under test.

    If vLLM runs the V0 engine and the case gives alternative settings for V0, the returned job has
    those settings. Otherwise the job is unchanged.
    """
    variant = job.case.variant("v0-engine") if v0_engine.is_in_use() else None
    return job.changed(case=variant or job.case)


def choose_model(job: Job) -> Model:
    """Check the case's architecture, hardware needs and layer ids, and return its model."""
    case = job.case
    if case.has_architecture:
        registry.require_known(case.model)
    hardware.require_for(case)
    model = isolated_model(case, job.tolerance, is_compared=not job.exports_states)
    connector_setup.allow_rounding(job, model)
    try:
        case.check_layers(model.num_layers)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    return model


def adapt_vllm(job: Job) -> None:
    """Make a custom connector importable, and apply the job's patches to vLLM.

    If the case sets `used_cache`, also arrange to shuffle the scheduler's free KV-cache blocks.
    """
    if job.case.extracts:
        releases.learn_cache_layout()
    inheritance.set_up(_change_vllm, job)


def _change_vllm(job: Job) -> None:
    connector_setup.find_plugins(job)
    apply_patches(job.patches)
    connector_setup.adapt_added_connector(job)
    if job.case.used_cache:
        hooks.when_scheduler_is_built(hooks.Scheduler.shuffle_free_blocks)


def start_drafter_reference(job: Job, model: Model) -> None:
    """Start a second vLLM that computes the drafter's expected outputs, one request at a time.

    Do nothing if the model has no scaled-down drafter, or drafts by lookup. Call this after
    applying patches, so that the second vLLM has them too.
    """
    if not (drafter := model.drafter) or drafter.drafts.is_lookup:
        return
    seeded = Path(job.directory, "drafter-parameters.safetensors")
    inheritance.set_up(own_parameters.prepare_drafter, None if drafter.has_weights else seeded)
    arguments = engine.drafter_reference_arguments(model, Path(job.directory, "model"))
    drafter.reference = in_a_fork(
        "alone.log", DrafterReference, job.case, arguments, expected=EXPECTED_ERRORS
    )
    # Run the single-rank reference now, because only it can generate the unsharded weights.
    if job.case.ranks > 1 and not drafter.has_weights:
        drafter.reference_step([1, 2])


def open_storage(job: Job, model: Model) -> Client:
    """Create the connector's output folder, and return a Client that reads the files saved there.

    This also writes the prompts' tokens to the job's folder, and raises the limit on open files. If
    the case sets `storage`, writes to the output folder are made to fail. A connector that needs a
    Mooncake store gets one.
    """
    # This raises if the model cannot take the requests.
    prompts = model.prompts(job.case.requests, 0)
    Path(job.directory, PROMPTS_FILE).write_text(json.dumps(prompts))
    storage = engine.storage_path(job)
    storage.mkdir()
    # Each running request keeps a lock file open, so raise the limit on open files as `vllm serve`
    # does.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if job.case.storage:
        inheritance.set_up(fail_storage, storage, job.case.storage)
    client = Client(storage, job.connector)
    connector_setup.start_store(job)
    return client


def attach_observers(job: Job) -> None:
    """Install the hooks that log events from vLLM's scheduler and workers, and seed request ids.

    vLLM's old V0 engine gets no such hooks. If vLLM starts other processes, the exceptions that
    occur in them are logged too.
    """
    if job.case.has_processes:
        inheritance.set_up(remote_errors.relay_exceptions, os.getpid())
    if not v0_engine.is_in_use():
        inheritance.set_up(hooks.seed_request_ids)
        inheritance.set_up(observers.attach, job)
        # This process registers the test models when it builds the engine.
        inheritance.repeat_when_spawned(engine.register_models)
