"""Finds and reads the config.json of the user's model. No other file of the model is read."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..catalog.architectures import TEXT_CONFIGS, config_path, depth_in, read_config
from ..errors import InputError

_TOWERS = ("vision_config", "audio_config", "thinker_config")


class NoConfigError(Exception):
    """A model's config.json is unavailable. The server's other arguments can still be checked."""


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
            f"Hugging Face Hub ({type(error).__name__})"
        ) from error


def find_config(name: str, given: dict[str, Any]) -> Path:
    """Return the path of a model's config.json, downloading it if `name` is not a local path.

    `given` holds the parsed `vllm serve` arguments, for `revision` and `hf_token`. Raise
    NoConfigError if there is no usable config.
    """
    try:
        return config_path(Path(name) if os.path.exists(name) else _downloaded(name, given))
    except InputError as error:
        raise NoConfigError(str(error).removesuffix(".")) from error


def find_model(given: dict[str, Any]) -> UserModel | None:
    """Read the config.json of the model that the `vllm serve` arguments in `given` name.

    Return None if they name no model.
    """
    if not (name := given.get("hf_config_path") or given.get("model")):
        return None
    path = find_config(name, given)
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
