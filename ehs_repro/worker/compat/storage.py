"""The client protocol of vLLM's built-in connector: file names, tensor keys and lock files."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...cases.connectors import EXTRACTION_CONNECTOR, LOCK_OPTION
from ...virtual_gpu import RenamedError, around
from .registry import EXTRACTION_DRAFTER, has, model_class

KEYS = ("hidden_states", "token_ids")
_SUFFIX = ".safetensors"
_ENGINE_ID = re.compile(
    r"((?P<completion>\d+)_)?(chatcmpl-|(?P<api>cmpl-))?r(?P<serial>\d+)(?(api)-(?P<place>\d+))"
)


@functools.cache
def connector_class() -> Any:
    """Return vLLM's ExampleHiddenStatesConnector class."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    return KVConnectorFactory.get_connector_class_by_name(EXTRACTION_CONNECTOR)


def connector_module() -> Any:
    return sys.modules[connector_class().__module__]


def around_save(wrapper: Callable[..., None]) -> None:
    """Replace the connector's file write with `wrapper(save, tensors, path)`.

    `save` is safetensors' `save_file`, which the connector imports or calls through its module.
    """
    import safetensors.torch

    module = connector_module()
    around(module if hasattr(module, "save_file") else safetensors.torch, "save_file")(wrapper)


def extraction_module() -> Any:
    """Return the vLLM module that defines the extraction drafter and its cache write."""
    return sys.modules[model_class(EXTRACTION_DRAFTER).__module__]


@functools.cache
def cache_write_name() -> str:
    """Return the name of the function of `extraction_module` that writes rows to the cache.

    That name is private, so it is found as the function that the attention implementation calls.
    """
    module = extraction_module()
    origins = {name: getattr(value, "__module__", "") for name, value in vars(module).items()}
    # A patch may have replaced the function, so only those imported from vLLM are ruled out.
    own = {
        name: getattr(module, name)
        for name, origin in origins.items()
        if origin == module.__name__ or (origin and not origin.startswith("vllm."))
    }
    updates = (
        each.do_kv_cache_update for each in own.values() if hasattr(each, "do_kv_cache_update")
    )
    called = [name for update in updates for name in update.__code__.co_names if name in own]
    if len(called) != 1:
        raise RenamedError(f"the one function that do_kv_cache_update calls in {module.__name__}")
    return called[0]


def is_cache_layer(layer: object) -> bool:
    """Return True for the attention layer that holds the hidden-state cache."""
    return has(EXTRACTION_DRAFTER) and type(layer).__module__ == extraction_module().__name__


def supports_cache_groups() -> bool:
    """Return True if the connector supports several KV-cache groups, as hybrid models need."""
    return hasattr(connector_class(), "request_finished_all_groups")


@functools.cache
def connector_reads(option: str) -> bool:
    """Return True if the connector's source mentions this option of a request or of its config.

    Clients depend on the names of those options, so they outlast the connector's private names.
    """
    return option in inspect.getsource(connector_module())


def saves_output_rows() -> bool:
    """Return True if the connector can save the hidden states of generated tokens."""
    return connector_reads("include_output_tokens")


def has_locks_turned_off(transfer_config: Any) -> bool:
    """Return True if a `KVTransferConfig` makes the connector save files without lock files."""
    settings = transfer_config.kv_connector_extra_config if transfer_config else {}
    return not settings.get(LOCK_OPTION, True) and connector_reads(LOCK_OPTION)


def allows_custom_paths(transfer_config: Any) -> bool:
    """Return True if a `KVTransferConfig` makes the connector save where each request asks."""
    if not transfer_config or transfer_config.kv_connector != EXTRACTION_CONNECTOR:
        return False
    option = "allow_custom_save_path"
    return bool(transfer_config.kv_connector_extra_config.get(option)) and connector_reads(option)


def paths_in(reply_params: Any) -> list[Path]:
    """Return the distinct safetensors paths anywhere in a reply's `kv_transfer_params`.

    Nested dicts and lists are searched, so any format for returning several files is accepted.
    """
    if isinstance(reply_params, (dict, list)):
        parts = reply_params.values() if isinstance(reply_params, dict) else reply_params
        return list(dict.fromkeys(path for part in parts for path in paths_in(part)))
    return (
        [Path(reply_params)]
        if isinstance(reply_params, str) and reply_params.endswith(_SUFFIX)
        else []
    )


def sequence_name(engine_id: str) -> str:
    """Convert a vLLM request id to the harness's name for the sequence, such as "r3" or "r3c1".

    "r3" is completion 0 of request 3, and "r3c1" is its completion 1. The harness submits a request
    under an id such as "r3", to which vLLM may add a completion index, an API prefix, a prompt
    index and a random suffix. The prompt index counts on from the request number, so
    "1_cmpl-r3-2-ab12" gives "r5c1". An id in any other format is returned unchanged.
    """
    if not (found := _ENGINE_ID.match(engine_id)):
        return engine_id
    serial = int(found["serial"]) + int(found["place"] or 0)
    return f"r{serial}" + (f"c{found['completion']}" if int(found["completion"] or 0) else "")


@functools.lru_cache(maxsize=64)
def lock_of(path: Path) -> Path | None:
    """Return the path of a saved file's `.lock` file, or None if this release writes none.

    vLLM added lock files together with the `load_hidden_states` reader. In earlier releases, a file
    had to be complete by the time its path was returned.
    """
    uses_locks = hasattr(connector_module(), "load_hidden_states")
    return path.with_name(f"{path.name}.lock") if uses_locks else None


def files_of(path: Path) -> set[Path]:
    """Return a set with `path` and, if this vLLM release writes lock files, its `.lock` path."""
    return {path, lock_of(path) or path}


def left_behind(storage: Path, request: str) -> Path | None:
    """Return the path of a file in `storage` that is named after `request`, or None.

    A lock file also counts, and gives the path of the file that it guards.
    """
    names = (file.name.removesuffix(".lock") for file in storage.glob(f"*{_SUFFIX}*"))
    names = (name for name in names if sequence_name(name) == request)
    name = min(names, key=len, default=None)
    return storage / name if name else None
