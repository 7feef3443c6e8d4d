"""Asks vLLM whether it would start with a user's arguments and the model's real config.

This runs the checks that `vllm serve` makes before it loads weights, in a process of its own.
"""

import contextlib
import copy
import importlib
import json
import os
import re
import traceback
from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...errors import InputError
from ...virtual_gpu import module_exists, replace, returning
from .. import blame
from . import releases
from .hardware import gpu_model
from .registry import inspect_models_in_process, require_known

_ENOUGH_GPUS = 4096
_LACKS_SOMETHING = re.compile(r"(?i)(cannot|could not|unable to) (find|import|load)|\binstall")
_NEED_OTHER_FILES = (
    *("hf_config_path", "revision", "config_format", "generation_config", "load_format"),
    *("tokenizer", "tokenizer_mode", "reasoning_parser", "reasoning_config", "trust_remote_code"),
)
"""The arguments with which vLLM would read more of the model's files than its config.json."""
_PARSER_CHECKS = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.openai.api_server")
"""The modules that have held `validate_api_server_args`, newest first."""


def validate(arguments: Namespace, folders: dict[str, str], variables: list[str]) -> dict[str, Any]:
    """Return at most one of the `error`, `refusal` and `not_validated` fields of ParsedArguments.

    `folders` has the config.json of the `model` and perhaps the `drafter`. An exception counts as a
    refusal only if vLLM accepts that model with its default arguments, and without the user's
    `variables`. Otherwise the cause may be a file that is not there, such as the model's code.
    """
    if "model" not in folders:
        return {}
    from vllm.platforms import current_platform

    inspect_models_in_process()
    replace(type(current_platform), device_count=staticmethod(returning(_ENOUGH_GPUS)))
    try:
        _check_server_options(arguments)
        config = _engine_config(arguments, folders)
        _check_adapters(arguments, config)
        _check_attention_backend(config)
    except InputError as error:
        return {"error": f"{error}."}
    except Exception as error:
        traceback.print_exception(error)
        raised = blame.describe(error)
        if unknown := _unknown_architecture(arguments, folders["model"]):
            return {"error": unknown}
        if (
            raised.owner == "vllm"
            and _is_about_arguments(error)
            and _accepts_the_model(folders, variables)
        ):
            return {"refusal": raised}
        return {"not_validated": raised.text}
    return {}


def _unknown_architecture(arguments: Namespace, folder: str) -> str | None:
    """Return a message if neither vLLM, Transformers nor remote code has the model's class."""
    config = json.loads(Path(folder, "config.json").read_bytes()) | (arguments.hf_overrides or {})
    try:
        require_known(config["architectures"][0])
    except InputError as error:
        return None if "auto_map" in config else str(error)
    return None


def _is_about_arguments(error: BaseException) -> bool:
    """Return False if a library raised the error, or if a file or a package may be missing."""
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    frames = traceback.extract_tb(error.__traceback__)
    is_vllms = isinstance(error, ValidationError) or "vllm" in Path(frames[-1].filename).parts
    chain = (error, error.__cause__, error.__context__)
    lacks_something = any(isinstance(each, (OSError, ImportError)) for each in chain)
    return is_vllms and not lacks_something and not _LACKS_SOMETHING.search(str(error))


def _check_server_options(arguments: Namespace) -> None:
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args

    validate_parsed_serve_args(arguments)
    # A plugin registers further parsers, so vLLM's list of names would be incomplete.
    if arguments.tool_parser_plugin or getattr(arguments, "reasoning_parser_plugin", None):
        return
    module = importlib.import_module(next(filter(module_exists, _PARSER_CHECKS)))
    named = copy.deepcopy(arguments)
    if arguments.reasoning_parser:
        named.structured_outputs_config.reasoning_parser = arguments.reasoning_parser
    module.validate_api_server_args(named)


def _default_arguments() -> Namespace:
    return releases.serve_parser()[0].parse_args(["serve"])


def _engine_config(arguments: Namespace, folders: dict[str, str]) -> Any:
    """Return vLLM's config for the arguments, with the models read from local folders."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    local = copy.deepcopy(arguments)
    defaults = vars(_default_arguments())
    vars(local).update({name: defaults[name] for name in _NEED_OTHER_FILES if name in defaults})
    local.model = folders["model"]
    if drafter := folders.get("drafter"):
        if getattr(local, "spec_model", None):
            local.spec_model = drafter
        else:
            local.speculative_config |= {"model": drafter, "revision": None}
    engine = AsyncEngineArgs.from_cli_args(local)
    return engine.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)


def _accepts_the_model(folders: dict[str, str], variables: list[str]) -> bool:
    for name in variables:
        os.environ.pop(name, None)
    try:
        _engine_config(_default_arguments(), {"model": folders["model"]})
    except Exception:
        traceback.print_exc()
        return False
    return True


def _check_attention_backend(config: Any) -> None:
    """Raise InputError if the chosen attention backend says that it cannot run on this GPU.

    vLLM's other checks of a backend depend on the model's sizes, and are made by the engine.
    """
    from vllm.platforms import current_platform

    backend = getattr(getattr(config, "attention_config", None), "backend", None)
    capability = current_platform.get_device_capability()
    if backend and not backend.get_class().supports_compute_capability(capability):
        raise InputError(
            f"the attention backend {backend.name} does not support the GPU ({gpu_model()})"
        )


def _check_adapters(arguments: Namespace, config: Any) -> None:
    """Make the checks with which vLLM starts to load each adapter of --lora-modules.

    An adapter on the Hugging Face Hub is not downloaded, and so is not checked.
    """
    from huggingface_hub.utils import validate_repo_id
    from vllm.lora.peft_helper import PEFTHelper

    for adapter in arguments.lora_modules or ():
        if config.lora_config is None:
            raise InputError("--lora-modules needs --enable-lora")
        if ((folder := Path(adapter.path).expanduser()) / "adapter_config.json").is_file():
            PEFTHelper.from_local_dir(str(folder), None).validate_legal(config.lora_config)
            continue
        with contextlib.suppress(ValueError):
            validate_repo_id(adapter.path)
            if not folder.exists():
                continue
        raise InputError(
            f"loading the adapter {adapter.name} would fail, because {adapter.path} has no "
            "adapter_config.json"
        )
