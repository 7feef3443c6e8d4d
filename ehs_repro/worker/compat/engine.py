"""Builds the vLLM engine that a case describes."""

import copy
import dataclasses
import inspect
import json
import os
import re
import traceback
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm import LLM, EngineArgs, ModelRegistry

from ...cases import AUTO, BLOCK_SIZE, Case, Drafts
from ...errors import InputError, did_you_mean
from ...formats.protocol import ENGINE_FILE, JOB_FILE, Job
from ...system.redaction import redact
from ..blame import is_plugin
from ..models.base import Model
from . import v0_engine
from .connectors import connector_arguments
from .parser_tokens import add_parser_tokens
from .registry import inspect_models_in_process
from .server import Server

if not v0_engine.is_in_use():
    from . import recurrent_layers, weightless_layers


# A traceback that includes these files comes from after vLLM validated its arguments.
_ENGINE_INTERNALS = re.compile(r"vllm/v1/(engine/core|executor/|worker/)")
# The harness's defaults for these settings are dropped if vLLM refuses them.
_SOFT_DEFAULTS = (
    "enable_chunked_prefill",
    "max_num_batched_tokens",
    "max_num_seqs",
    "block_size",
    "kv_cache_memory_bytes",
)
_MAX_LORAS = 4
# These optimizations skip some computation, so they are off when vLLM computes expected values.
_SHORTCUTS = ("swa_bounded_replay", "kv_sharing_fast_prefill")


def storage_path(job: Job) -> Path:
    """Return the folder in which the connector saves the job's hidden states."""
    return Path(job.directory) / "hidden_states"


def build(job: Job, model: Model, without: Collection[str] = ()) -> Any:
    """Return the job's engine, or a running Server if the case goes through `vllm serve`.

    `without` names engine settings to leave out. Except on the V0 engine, the arguments and the job
    are also saved as JSON in the job's folder.
    """
    given = arguments_of(job, model, without)
    if v0_engine.is_in_use():
        return v0_engine.build(job.case, given)
    register_models()
    choose_runner(job.case)
    (Path(job.directory) / ENGINE_FILE).write_text(redact(json.dumps(given, indent=1)))
    (Path(job.directory) / JOB_FILE).write_text(redact(job.model_dump_json()))
    if any(request.adapter for request in job.case.requests):
        os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if job.case.uses_server:
        return Server(given, job.case, Path(job.directory))
    return LLM(**given).llm_engine


def choose_runner(case: Case) -> None:
    """Make vLLM use the model runner, V1 or V2, that the case asks for, if any."""
    if case.runner:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(case.runner == "v2"))


def build_reference(case: Case, given: dict[str, Any]) -> LLM:
    """Build the vLLM engine that computes expected values, with its optimizations turned off.

    It runs eagerly, one unchunked prompt at a time, with no prefix caching. `given` holds further
    engine arguments, which override those settings.
    """
    register_models()
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    plain = {
        "skip_tokenizer_init": True,
        "max_model_len": (limit := max(case.max_model_len + 1, 16)),
        "max_num_batched_tokens": max(limit, 128) + (2 * case.drafts.tokens if case.drafts else 0),
        "max_num_seqs": 1,
        "enforce_eager": True,
        # Some models require chunked prefill. No prompt is long enough to be chunked.
        "enable_chunked_prefill": True,
        "enable_prefix_caching": False,
        "async_scheduling": False,
    }
    shortcuts = dict.fromkeys(known.intersection(_SHORTCUTS), False)
    return LLM(
        **_without_automatic_values(_small_defaults(case, plain) | plain | given | shortcuts)
    )


def arguments_of(job: Job, model: Model, without: Collection[str]) -> dict[str, Any]:
    """Save the model in the job's folder, and return the keyword arguments for vLLM's `LLM`.

    The arguments are ehs-repro's defaults, overridden by the case's `engine` table. Each key in
    `without` is reset by one level: to ehs-repro's default (if any) if the case sets that key, and
    otherwise to vLLM's default.
    """
    case = job.case
    _check_keys(case.engine)
    given = {key: value for key, value in case.engine.items() if key not in without}
    defaults = {
        key: value
        for key, value in (_small_defaults(case, given) | model.engine_defaults()).items()
        if key in case.engine or key not in without
    }
    folder = Path(job.directory) / "model"
    model.save(folder)
    arguments = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "load_format": model.load_format,
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_model_len": case.max_model_len,
    }
    if v0_engine.is_in_use():
        return arguments
    # A server normally gets the generated tokenizer. A real architecture gets it only if a request
    # needs text, because vLLM would expect that architecture's special tokens in it.
    has_text = any(request.needs_tokenizer for request in case.requests)
    if has_text or (case.uses_server and not case.has_architecture):
        arguments["skip_tokenizer_init"] = False
    if any(request.prompt_embeds for request in case.requests):
        arguments["enable_prompt_embeds"] = True
    if not case.serve and (
        adapters := {request.adapter.name for request in case.requests if request.adapter}
    ):
        arguments |= {"enable_lora": True, "max_loras": min(len(adapters), _MAX_LORAS)}
    arguments |= defaults | _speculative_arguments(case, model, folder)
    arguments |= connector_arguments(job, storage_path(job)) | copy.deepcopy(given)
    if not arguments["skip_tokenizer_init"]:
        model.save_tokenizer(folder)
        if case.serve:
            add_parser_tokens(folder)
    return _without_automatic_values(arguments)


def _without_automatic_values(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the engine arguments, without `block_size` if vLLM is to choose it."""
    return {key: value for key, value in arguments.items() if (key, value) != ("block_size", AUTO)}


def default_keys(case: Case) -> list[str]:
    """Return the engine arguments for which ehs-repro's default may be dropped if vLLM refuses it.

    Arguments that the case sets itself are not included.
    """
    return [key for key in _SOFT_DEFAULTS if key not in case.engine]


def is_refusal(error: BaseException) -> bool:
    """Return True if `error` is vLLM rejecting its arguments, as opposed to crashing.

    Any exception counts if its traceback does not reach the engine core, executor or worker. From
    inside those, only a ValueError or NotImplementedError counts, and only if a `raise` statement
    or pydantic's validation raised it outside the KV connector.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if not any(_ENGINE_INTERNALS.search(frame.filename) for frame in frames):
        return True
    # The connector's checks fail because of its own state, and not the user's arguments.
    if "/kv_transfer/" in frames[-1].filename or is_plugin(frames[-1].filename):
        return False
    is_raised = isinstance(error, ValidationError) or (frames[-1].line or "").startswith("raise")
    return is_raised and isinstance(error, (ValueError, NotImplementedError))


def _check_keys(engine: dict[str, Any]) -> None:
    """Raise InputError if the case's `engine` table has a key that this vLLM does not accept."""
    known = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    own = inspect.signature(LLM.__init__).parameters.keys() - {"self", "kwargs"}
    what = "an argument of this vLLM's LLM class"
    _check_table(engine, dict.fromkeys(own) | known, "engine", what)


def _check_table(table: dict[str, Any], known: dict[str, Any], where: str, what: str) -> None:
    """Raise InputError if `table`, or a config nested in it, has a key that is not in `known`.

    `known` maps each valid key to its type. The message reads "<where>.<key> is not <what>".
    """
    for key, value in table.items():
        if key not in known:
            raise InputError(f"{where}.{key} is not {what}.{did_you_mean(key, known)}")
        for kind in (known[key], *typing.get_args(known[key])) if isinstance(value, dict) else ():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                fields = {field.name: field.type for field in dataclasses.fields(kind)}
                _check_table(value, fields, f"{where}.{key}", f"a field of {kind.__name__}")


def register_models() -> None:
    """Register the harness's test models with vLLM, and make vLLM inspect models in-process.

    They are registered as classes. vLLM inspects a model that is registered by name in a
    subprocess, which takes seconds.
    """
    models = {
        "WeightlessLlama": weightless_layers.WeightlessLlama,
        "EagleWeightlessLlama": weightless_layers.WeightlessEagle,
        "WeightlessHybrid": recurrent_layers.WeightlessHybrid,
        "WeightlessMamba": recurrent_layers.WeightlessMamba,
    }
    for name, model in models.items():
        ModelRegistry.register_model(name, model)
    inspect_models_in_process()


def _small_defaults(case: Case, given: dict[str, Any]) -> dict[str, Any]:
    """Return engine arguments with small batch and cache sizes, for a tiny test model.

    They replace vLLM's defaults, which suit a data-centre GPU. `given` holds the case's own engine
    arguments, which the batch sizes are made to fit.
    """
    if case.serve:  # The user's server keeps vLLM's defaults, except for the cache's size.
        return {"kv_cache_memory_bytes": case.cache_bytes * 3 // 2, "gpu_memory_utilization": 0.1}
    rows_each = 1 + (case.drafts.tokens if case.drafts else 1)
    enough = max(case.max_model_len, 128, given.get("max_num_seqs", 0) * rows_each)
    token_budget = given.get("max_num_batched_tokens", enough)
    return {
        "max_num_batched_tokens": token_budget,
        "max_num_seqs": min(16, token_budget),
        "block_size": BLOCK_SIZE,
        # Some releases refuse chunked prefill together with extraction.
        "enable_chunked_prefill": False,
        # The extra half is for the KV cache of the model's attention layers.
        "kv_cache_memory_bytes": case.cache_bytes * 3 // 2,
        # On a real GPU, vLLM checks that this fraction of memory is free.
        "gpu_memory_utilization": 0.1,
        "disable_log_stats": True,
    }


def _speculative_arguments(case: Case, model: Model, folder: Path) -> dict[str, Any]:
    """Return the engine arguments that turn on the case's extraction or drafter."""
    if case.extracts:
        layers = {"eagle_aux_hidden_state_layer_ids": list(case.layers)}
        return {
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": layers},
            },
        }
    if case.drafts is None:
        return {}
    drafter = model.drafter.save(folder) if model.drafter else folder
    return {"speculative_config": _drafter_config(case.drafts, drafter)}


def _drafter_config(drafts: Drafts, folder: Path | None) -> dict[str, Any]:
    """Return the `speculative_config` for a drafter whose checkpoint is in `folder`."""
    config: dict[str, Any] = {"method": drafts.method, "num_speculative_tokens": drafts.tokens}
    if drafts.method in ("ngram", "ngram_gpu"):
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 2}
    elif folder:
        config["model"] = str(folder)
    if drafts.max_model_len:
        config["max_model_len"] = drafts.max_model_len
    return config | copy.deepcopy(drafts.settings)


def drafter_reference_arguments(model: Model, folder: Path) -> dict[str, Any]:
    """Save the model in `folder` and its drafter next to it, and return engine arguments for both.

    The arguments are for the single-rank engine that computes the drafter's expected outputs.
    """
    assert model.drafter
    model.save(folder)
    speculation = _drafter_config(model.drafter.drafts, model.drafter.save(folder))
    speculation.pop("draft_tensor_parallel_size", None)
    return model.engine_defaults() | {
        "model": str(folder),
        "load_format": model.load_format,
        "dtype": str(model.dtype).removeprefix("torch."),
        "speculative_config": speculation,
    }
