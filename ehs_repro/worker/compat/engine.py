"""Builds the vLLM engine that a case describes."""

import dataclasses
import inspect
import os
from pathlib import Path
from typing import Any

from vllm import LLM, EngineArgs, ModelRegistry

from ...cases import BLOCK_SIZE, Case
from ...errors import InputError, did_you_mean
from ...protocol import Connector, Job
from ..models.base import Model
from . import v0_engine

if not v0_engine.is_target():
    from . import recurrent_layers, weightless_layers


def storage_path(job: Job) -> Path:
    return Path(job.directory) / "hidden_states"


def build(job: Job, model: Model) -> Any:
    case = job.case
    _check_keys(case)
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
        return v0_engine.build(case, arguments)
    _register_models()
    if case.runner:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(case.runner == "v2"))
    arguments |= _small_defaults(case) | _speculation(job, case, folder) | case.engine
    return LLM(**arguments).llm_engine


def _check_keys(case: Case) -> None:
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    known |= set(inspect.signature(LLM.__init__).parameters) - {"self", "kwargs"}
    for key in case.engine.keys() - known:
        hint = did_you_mean(key, known)
        raise InputError(f"engine.{key} is not an argument of this vLLM's LLM class.{hint}")


def _register_models() -> None:
    """Classes, not names: vLLM inspects a named model in a subprocess, which takes seconds."""
    models = {
        "WeightlessLlama": weightless_layers.WeightlessLlama,
        "EagleWeightlessLlama": weightless_layers.WeightlessEagle,
        "WeightlessHybrid": recurrent_layers.WeightlessHybrid,
    }
    for name, model in models.items():
        ModelRegistry.register_model(name, model)
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def _small_defaults(case: Case) -> dict[str, Any]:
    """vLLM's own sizes suit a data-centre GPU. Its other defaults are left alone."""
    engine: dict[str, Any] = case.engine
    token_budget = engine.get("max_num_batched_tokens", max(case.max_model_len, 128))
    return {
        "max_num_batched_tokens": token_budget,
        "max_num_seqs": min(16, token_budget),
        "block_size": BLOCK_SIZE,
        "enable_chunked_prefill": False,  # Some releases refuse it with extraction.
        "kv_cache_memory_bytes": case.cache_bytes,
        "gpu_memory_utilization": 0.1,  # On a real GPU, vLLM checks that this share is free.
        "disable_log_stats": True,
    }


def _speculation(job: Job, case: Case, folder: Path) -> dict[str, Any]:
    if case.extracts:
        layers = {"eagle_aux_hidden_state_layer_ids": list(case.layers)}
        return {
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": layers},
            },
            "kv_transfer_config": _transfer(job.connector, storage_path(job)),
        }
    if case.drafts is None:
        return {}
    drafter: dict[str, Any] = {"prompt_lookup_min": 2, "prompt_lookup_max": 2}
    if case.drafts.method == "eagle":
        drafter = {"model": str(folder)}
    speculation = {"method": case.drafts.method, "num_speculative_tokens": case.drafts.tokens}
    return {"speculative_config": speculation | drafter}


def _transfer(connector: Connector | None, storage: Path) -> dict[str, Any]:
    extra = {"shared_storage_path": str(storage)} | (connector.extra_config if connector else {})
    return {
        "kv_connector": connector.name if connector else "ExampleHiddenStatesConnector",
        "kv_connector_module_path": connector.module if connector else None,
        "kv_role": "kv_producer",
        "kv_connector_extra_config": extra,
    }
