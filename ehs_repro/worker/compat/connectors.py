"""Builds the engine arguments that select a job's KV connectors."""

from pathlib import Path
from typing import Any

from ...cases.connectors import (
    EXTRACTION_CONNECTOR,
    MULTI_CONNECTOR,
    OFFLOADING_CONNECTORS,
    CaseConnector,
)
from ...errors import InputError, did_you_mean
from ...formats.protocol import Job
from ..errors import UnsupportedError
from ..process import mooncake_store

_CPU_BYTES = 32 << 20
_FEATURES = {"SimpleCPUOffloadConnector": "simple-cpu-offload"}
"""For a connector that only some releases have, its name in cases/records/skips.toml."""


def registered_names() -> list[str]:
    """Return the names of the KV connectors in vLLM's registry."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    return list(KVConnectorFactory._registry)


def require_registered(name: str) -> None:
    """Raise UnsupportedError if this vLLM is too old for the connector, or else InputError."""
    if name in (known := registered_names()):
        return
    if name in _FEATURES:
        raise UnsupportedError(f"this vLLM has no {name}", _FEATURES[name])
    raise InputError(f"This vLLM has no connector named {name!r}.{did_you_mean(name, known)}")


def connector_arguments(job: Job, folder: Path) -> dict[str, Any]:
    """Return the engine arguments for the job's connectors. Hidden states are saved in `folder`."""
    added = job.case.connector
    configs = [_extraction_config(job, folder)] if job.case.extracts else []
    if added and added.name != MULTI_CONNECTOR:
        configs.append(_added_config(added, Path(job.directory)))
    if added and job.case.extracts:
        own = added.config if added.name == MULTI_CONNECTOR else {}
        configs = [_config(MULTI_CONNECTOR, "kv_both", own | {"connectors": configs})]
    return {"kv_transfer_config": configs[0]} if configs else {}


def _config(name: str, role: str, extra: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def _extraction_config(job: Job, folder: Path) -> dict[str, Any]:
    """Return the `kv_transfer_config` for vLLM's extraction connector or the job's custom one."""
    connector = job.connector
    extra: dict[str, object] = {"shared_storage_path": str(folder)}
    if any(request.own_path for request in job.case.requests):
        extra["allow_custom_save_path"] = True
    extra |= connector.extra_config if connector else {}
    if connector and connector.uses_mooncake:  # TorchSpec reads these from the environment instead.
        given = extra.get("mooncake")
        extra["mooncake"] = (given if isinstance(given, dict) else {}) | mooncake_store.SETTINGS
    config = _config(connector.name if connector else EXTRACTION_CONNECTOR, "kv_producer", extra)
    return config | {"kv_connector_module_path": connector.module if connector else None}


def _added_config(added: CaseConnector, directory: Path) -> dict[str, Any]:
    """Return the `kv_transfer_config` for the connector that the case's table names."""
    defaults: dict[str, Any] = {}
    if added.name in OFFLOADING_CONNECTORS:
        defaults["cpu_bytes_to_use"] = _CPU_BYTES  # vLLM's default takes gigabytes.
    elif added.name == "ExampleConnector":
        defaults["shared_storage_path"] = str(directory / "kv_cache")
    return _config(added.name, "kv_both", defaults | added.config)
