"""Finds and reads the config.json of the user's model. No other file of the model is read."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..catalog.architectures import TEXT_CONFIGS, depth_in, read_config
from ..catalog.model_configs import find_config

_TOWERS = ("vision_config", "audio_config", "thinker_config")
_ROTARY_KEYS = ("rope_scaling", "rope_parameters")
"""Transformers' old and new name for the same setting."""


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
