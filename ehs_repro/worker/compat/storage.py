"""What vLLM's own connector promises its clients: names, keys and locks."""

import functools
import importlib
from pathlib import Path
from typing import Any

KEYS = ("hidden_states", "token_ids")
_SUFFIX = ".safetensors"


@functools.cache
def connector_module() -> Any:
    package = "vllm.distributed.kv_transfer.kv_connector.v1"
    return importlib.import_module(f"{package}.example_hidden_states_connector")


def extraction_module() -> Any:
    return importlib.import_module("vllm.model_executor.models.extract_hidden_states")


def supports_cache_groups() -> bool:
    return hasattr(connector_module().ExampleHiddenStatesConnector, "request_finished_all_groups")


def saves_output_rows() -> bool:
    """Output rows came with saving after a request ends, which is what PendingSave is for."""
    return hasattr(connector_module(), "PendingSave")


def path_in(transfer_params: dict[str, Any]) -> Path | None:
    path = transfer_params.get("hidden_states_path")
    return Path(path) if path else None


def lock_of(path: Path) -> Path | None:
    """Locks came with a reader that opens one. Before that, a returned path was a whole file."""
    promised = hasattr(connector_module(), "load_hidden_states")
    return path.with_name(f"{path.name}.lock") if promised else None


def files_of(path: Path) -> set[Path]:
    return {path, lock_of(path) or path}


def left_behind(storage: Path, request: str) -> Path | None:
    """vLLM names a file by the request, a hyphen and a random word."""
    names = (file.name.removesuffix(".lock") for file in storage.glob(f"{request}-*{_SUFFIX}*"))
    name = min(names, key=len, default=None)
    return storage / name if name else None
