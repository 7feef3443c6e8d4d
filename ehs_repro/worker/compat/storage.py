"""What vLLM's own connector promises its clients: names, keys and locks."""

import functools
import re
import sys
from pathlib import Path
from typing import Any

from .registry import EXTRACTION_DRAFTER, model_class

CONNECTOR = "ExampleHiddenStatesConnector"
KEYS = ("hidden_states", "token_ids")
_SUFFIX = ".safetensors"
_ENGINE_ID = re.compile(
    r"((?P<completion>\d+)_)?(chatcmpl-|(?P<api>cmpl-))?r(?P<serial>\d+)(?(api)-(?P<place>\d+))"
)


@functools.cache
def connector_class() -> Any:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    return KVConnectorFactory.get_connector_class_by_name(CONNECTOR)


def connector_module() -> Any:
    return sys.modules[connector_class().__module__]


def extraction_module() -> Any:
    return sys.modules[model_class(EXTRACTION_DRAFTER).__module__]


def supports_cache_groups() -> bool:
    return hasattr(connector_class(), "request_finished_all_groups")


def saves_output_rows() -> bool:
    """Output rows came with saving after a request ends, which is what PendingSave is for."""
    return hasattr(connector_module(), "PendingSave")


def paths_in(told: Any) -> list[Path]:
    """Wherever in a reply they are, so that any way of naming several files will do."""
    if isinstance(told, (dict, list)):
        parts = told.values() if isinstance(told, dict) else told
        return list(dict.fromkeys(path for part in parts for path in paths_in(part)))
    return [Path(told)] if isinstance(told, str) and told.endswith(_SUFFIX) else []


def sequence_name(engine_id: str) -> str:
    """Our name for it. vLLM adds the completion, the API, the prompt's place and a random word."""
    if not (found := _ENGINE_ID.match(engine_id)):
        return engine_id
    serial = int(found["serial"]) + int(found["place"] or 0)
    return f"r{serial}" + (f"c{found['completion']}" if int(found["completion"] or 0) else "")


@functools.lru_cache(maxsize=64)
def lock_of(path: Path) -> Path | None:
    """Locks came with a reader that opens one. Before that, a returned path was a whole file."""
    promised = hasattr(connector_module(), "load_hidden_states")
    return path.with_name(f"{path.name}.lock") if promised else None


def files_of(path: Path) -> set[Path]:
    return {path, lock_of(path) or path}


def left_behind(storage: Path, request: str) -> Path | None:
    names = (file.name.removesuffix(".lock") for file in storage.glob(f"*{_SUFFIX}*"))
    names = (name for name in names if sequence_name(name) == request)
    name = min(names, key=len, default=None)
    return storage / name if name else None
