"""Builds the engine arguments that select a job's KV connector."""

from pathlib import Path
from typing import Any

from ...formats.protocol import Job
from . import storage


def connector_arguments(job: Job, folder: Path) -> dict[str, Any]:
    """Return the engine arguments for the job's connector, which saves its files in `folder`."""
    return {"kv_transfer_config": _kv_transfer_config(job, folder)} if job.case.extracts else {}


def _kv_transfer_config(job: Job, folder: Path) -> dict[str, Any]:
    """Return the `kv_transfer_config` for vLLM's connector or the job's custom one."""
    connector = job.connector
    extra: dict[str, object] = {"shared_storage_path": str(folder)}
    if any(request.own_path for request in job.case.requests):
        extra["allow_custom_save_path"] = True
    extra |= connector.extra_config if connector else {}
    return {
        "kv_connector": connector.name if connector else storage.CONNECTOR,
        "kv_connector_module_path": connector.module if connector else None,
        "kv_role": "kv_producer",
        "kv_connector_extra_config": extra,
    }
