"""Finds a model's config.json on the disk or on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from ..errors import InputError, NoVerdictError
from .architectures import config_path


class NoConfigError(NoVerdictError):
    """The config.json of the user's model or drafter is unavailable, so nothing can be tested."""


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


def find_config(name: str, given: dict[str, Any] | None = None) -> Path:
    """Return the path of a model's config.json, downloading it if `name` is not a local path.

    `given` holds the parsed `vllm serve` arguments, for `revision` and `hf_token`. Raise
    NoConfigError if there is no usable config.
    """
    try:
        return config_path(Path(name) if os.path.exists(name) else _downloaded(name, given or {}))
    except InputError as error:
        raise NoConfigError(str(error)) from error
