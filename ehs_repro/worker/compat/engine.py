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

from ...cases import BLOCK_SIZE, Case, Drafts
from ...errors import InputError, did_you_mean
from ...formats.protocol import ENGINE_FILE, JOB_FILE, Job
from ...system.redaction import redact
from ..models.base import Model
from . import storage, v0_engine
from .server import Server

if not v0_engine.is_target():
    from . import recurrent_layers, weightless_layers


_PAST_THE_ARGUMENTS = re.compile(r"vllm/v1/(engine/core|executor/|worker/)")
_SOFT_DEFAULTS = (
    "enable_chunked_prefill",
    "max_num_batched_tokens",
    "max_num_seqs",
    "block_size",
    "kv_cache_memory_bytes",
)
_SHORTCUTS = ("swa_bounded_replay", "kv_sharing_fast_prefill")


def storage_path(job: Job) -> Path:
    return Path(job.directory) / "hidden_states"


def build(job: Job, model: Model, without: Collection[str] = ()) -> Any:
    given = arguments_of(job, model, without)
    if v0_engine.is_target():
        return v0_engine.build(job.case, given)
    _register_models()
    choose_runner(job.case)
    (Path(job.directory) / ENGINE_FILE).write_text(redact(json.dumps(given, indent=1)))
    (Path(job.directory) / JOB_FILE).write_text(redact(job.model_dump_json()))
    return Server(given) if job.case.uses_server else LLM(**given).llm_engine


def choose_runner(case: Case) -> None:
    if case.runner:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(case.runner == "v2"))


def build_alone(case: Case, given: dict[str, Any]) -> LLM:
    """An engine that takes each prompt whole and by itself, with every shortcut off."""
    _register_models()
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    plain = {
        "skip_tokenizer_init": True,
        "max_model_len": (limit := max(case.max_model_len + 1, 16)),
        "max_num_batched_tokens": max(limit, 128) + (2 * case.drafts.tokens if case.drafts else 0),
        "max_num_seqs": 1,
        "enforce_eager": True,
        "enable_chunked_prefill": True,  # Some models demand it. No prompt is long enough.
        "enable_prefix_caching": False,
        "async_scheduling": False,
    }
    shortcuts = dict.fromkeys(known.intersection(_SHORTCUTS), False)
    return LLM(**_small_defaults(case, plain) | plain | given | shortcuts)


def arguments_of(job: Job, model: Model, without: Collection[str]) -> dict[str, Any]:
    """`without` names keys to leave out: the case's where it has them, or else our defaults."""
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
    if v0_engine.is_target():
        return arguments
    # A real architecture's server would take our tokenizer for its own, with its special tokens.
    has_text = any(request.stop or request.chat for request in case.requests)
    if has_text or (case.uses_server and not case.has_architecture):
        arguments["skip_tokenizer_init"] = False
    if any(request.prompt_embeds for request in case.requests):
        arguments["enable_prompt_embeds"] = True
    arguments |= defaults | _speculation(job, model, folder) | copy.deepcopy(given)
    if not arguments["skip_tokenizer_init"]:
        model.save_tokenizer(folder)
    return arguments


def default_keys(case: Case) -> list[str]:
    return [key for key in _SOFT_DEFAULTS if key not in case.engine]


def is_refusal(error: BaseException) -> bool:
    """Any error while the arguments are read; after that, only one that vLLM spells out."""
    frames = traceback.extract_tb(error.__traceback__)
    if not any(_PAST_THE_ARGUMENTS.search(frame.filename) for frame in frames):
        return True
    if "/kv_transfer/" in frames[-1].filename:  # The connector's checks are of its own doing.
        return False
    is_raised = isinstance(error, ValidationError) or (frames[-1].line or "").startswith("raise")
    return is_raised and isinstance(error, (ValueError, NotImplementedError))


def _check_keys(engine: dict[str, Any]) -> None:
    known = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    own = inspect.signature(LLM.__init__).parameters.keys() - {"self", "kwargs"}
    what = "an argument of this vLLM's LLM class"
    _check_table(engine, dict.fromkeys(own) | known, "engine", what)


def _check_table(table: dict[str, Any], known: dict[str, Any], where: str, what: str) -> None:
    for key, value in table.items():
        if key not in known:
            raise InputError(f"{where}.{key} is not {what}.{did_you_mean(key, known)}")
        for kind in (known[key], *typing.get_args(known[key])) if isinstance(value, dict) else ():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                fields = {field.name: field.type for field in dataclasses.fields(kind)}
                _check_table(value, fields, f"{where}.{key}", f"a field of {kind.__name__}")


def _register_models() -> None:
    """Classes, not names: vLLM inspects a named model in a subprocess, which takes seconds."""
    models = {
        "WeightlessLlama": weightless_layers.WeightlessLlama,
        "EagleWeightlessLlama": weightless_layers.WeightlessEagle,
        "WeightlessHybrid": recurrent_layers.WeightlessHybrid,
        "WeightlessMamba": recurrent_layers.WeightlessMamba,
    }
    for name, model in models.items():
        ModelRegistry.register_model(name, model)
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def _small_defaults(case: Case, given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's own sizes suit a data-centre GPU. Its other defaults are left alone."""
    rows_each = 1 + (case.drafts.tokens if case.drafts else 1)
    enough = max(case.max_model_len, 128, given.get("max_num_seqs", 0) * rows_each)
    token_budget = given.get("max_num_batched_tokens", enough)
    return {
        "max_num_batched_tokens": token_budget,
        "max_num_seqs": min(16, token_budget),
        "block_size": BLOCK_SIZE,
        "enable_chunked_prefill": False,  # Some releases refuse it with extraction.
        "kv_cache_memory_bytes": case.cache_bytes * 3 // 2,  # The model's attention needs some.
        "gpu_memory_utilization": 0.1,  # On a real GPU, vLLM checks that this share is free.
        "disable_log_stats": True,
    }


def _speculation(job: Job, model: Model, folder: Path) -> dict[str, Any]:
    case = job.case
    if case.extracts:
        layers = {"eagle_aux_hidden_state_layer_ids": list(case.layers)}
        return {
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": layers},
            },
            "kv_transfer_config": _transfer(job),
        }
    if case.drafts is None:
        return {}
    drafter = model.drafter.save(folder) if model.drafter else folder
    return {"speculative_config": _drafting(case.drafts, drafter)}


def _drafting(drafts: Drafts, folder: Path | None) -> dict[str, Any]:
    config: dict[str, Any] = {"method": drafts.method, "num_speculative_tokens": drafts.tokens}
    if drafts.method == "ngram":
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 2}
    elif folder:
        config["model"] = str(folder)
    if drafts.max_model_len:
        config["max_model_len"] = drafts.max_model_len
    return config | copy.deepcopy(drafts.settings)


def arguments_for_drafting_alone(model: Model, folder: Path) -> dict[str, Any]:
    assert model.drafter
    model.save(folder)
    speculation = _drafting(model.drafter.drafts, model.drafter.save(folder))
    speculation.pop("draft_tensor_parallel_size", None)
    return model.engine_defaults() | {
        "model": str(folder),
        "load_format": model.load_format,
        "dtype": str(model.dtype).removeprefix("torch."),
        "speculative_config": speculation,
    }


def _transfer(job: Job) -> dict[str, Any]:
    connector = job.connector
    extra: dict[str, object] = {"shared_storage_path": str(storage_path(job))}
    if any(request.own_path for request in job.case.requests):
        extra["allow_custom_save_path"] = True
    extra |= connector.extra_config if connector else {}
    return {
        "kv_connector": connector.name if connector else storage.CONNECTOR,
        "kv_connector_module_path": connector.module if connector else None,
        "kv_role": "kv_producer",
        "kv_connector_extra_config": extra,
    }
