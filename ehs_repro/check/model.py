"""Finds and reads the config.json of the user's model. No other file of the model is read."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..catalog.architectures import TEXT_CONFIGS, config_path, depth_in, read_config
from ..errors import InputError, NoVerdictError

_TOWERS = ("vision_config", "audio_config", "thinker_config")
_ROTARY_KEYS = ("rope_scaling", "rope_parameters")
"""Transformers' old and new name for the same setting."""


class NoConfigError(NoVerdictError):
    """The config.json of the user's model or drafter is unavailable, so nothing can be tested."""


@dataclass(frozen=True)
class UserModel:
    """What `check` needs to know from the model's config.json."""

    config: Path
    architecture: str
    depth: int | None
    is_quantized: bool
    has_towers: bool
    """Whether the model has vision or audio encoders."""
    length_limit: int | None


def _downloaded(name: str, given: dict[str, Any]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(
                name, "config.json", revision=given.get("revision"), token=given.get("hf_token")
            )
        )
    except Exception as error:
        raise NoConfigError(
            f"{name} is not a local folder, and its config.json could not be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}). Give a folder with that file instead."
        ) from error


def find_config(name: str, given: dict[str, Any]) -> Path:
    """Return the path of a model's config.json, downloading it if `name` is not a local path.

    `given` holds the parsed `vllm serve` arguments, for `revision` and `hf_token`. Raise
    NoConfigError if there is no usable config.
    """
    try:
        return config_path(Path(name) if os.path.exists(name) else _downloaded(name, given))
    except InputError as error:
        raise NoConfigError(str(error)) from error


def find_model(given: dict[str, Any]) -> UserModel | None:
    """Read the config.json of the model that the `vllm serve` arguments in `given` name.

    Return None if they name no model.
    """
    if not (name := given.get("hf_config_path") or given.get("model")):
        return None
    return _model_at(find_config(name, given))


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply --hf-overrides as vLLM does: update a nested config, and replace any other value."""
    if overrides.keys() & _ROTARY_KEYS:
        config = {key: value for key, value in config.items() if key not in _ROTARY_KEYS}
    nested = {
        key: _overridden(config[key], value)
        for key, value in overrides.items()
        if key in (*TEXT_CONFIGS, *_TOWERS)
        and isinstance(config.get(key), dict)
        and isinstance(value, dict)
    }
    return config | overrides | nested


def folder_with(config: dict[str, Any], directory: Path) -> str:
    """Return a new folder with only this config.json, so that vLLM finds no remote code."""
    folder = tempfile.mkdtemp(prefix="config-", dir=directory)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def with_overrides(model: UserModel, overrides: dict[str, Any], directory: Path) -> UserModel:
    """Return the model with --hf-overrides applied to a copy of its config in `directory`."""
    folder = folder_with(_overridden(read_config(model.config), overrides), directory)
    return _model_at(Path(folder, "config.json"))


def _model_at(path: Path) -> UserModel:
    config = read_config(path)
    tables = [
        config,
        *(config[name] for name in TEXT_CONFIGS if isinstance(config.get(name), dict)),
    ]
    limits = [table.get("max_position_embeddings") for table in tables]
    return UserModel(
        config=path,
        architecture=config["architectures"][0],
        depth=depth_in(config),
        is_quantized=any(table.get("quantization_config") for table in tables),
        has_towers=any(config.get(name) for name in _TOWERS),
        length_limit=next((each for each in limits if isinstance(each, int) and each > 1), None),
    )
