"""Starts a real Mooncake store for one case, and tells the connectors where to find it.

Call `start` only in a private network namespace, because the store uses fixed ports.
"""

import importlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

from ...errors import InputError

_HOST, _PORT = "127.0.0.1", 50051
_SECONDS_TO_START = 60
_LOG = "mooncake.log"
SETTINGS: dict[str, str | int] = {
    "local_hostname": _HOST,
    "metadata_server": "P2PHANDSHAKE",
    "master_server_address": f"{_HOST}:{_PORT}",
    "protocol": "tcp",
    "device_name": "",
    "global_segment_size": 512 << 20,
    "local_buffer_size": 128 << 20,
}
"""The settings of each client. The transport is TCP, because RDMA needs hardware."""
NOT_EXERCISED = "Mooncake's RDMA transport (the store ran over TCP, on loopback)"


def start(directory: Path) -> None:
    """Start Mooncake's master, wait until it listens, and export the settings for its clients."""
    command = [
        _master_program(),
        f"--rpc_address={_HOST}",
        f"--rpc_port={_PORT}",
        f"--metrics_host={_HOST}",
        "--rpc_thread_num=2",
    ]
    # The shell exits at once, so the master is not among the descendants that are killed when an
    # engine is rebuilt. It stays in the case's process group, and ends with the case.
    with (directory / _LOG).open("w") as log:
        subprocess.run(["sh", "-c", '"$@" &', "sh", *command], stdout=log, stderr=log, check=True)
    _wait_until_listening(directory / _LOG)
    _export_settings(directory)


def _master_program() -> str:
    try:
        store = importlib.import_module("mooncake.store")
    except ImportError as error:
        raise InputError(
            f"This connector needs Mooncake, which cannot be imported: {error}. Install "
            "mooncake-transfer-engine-non-cuda for the vLLM under test, and the system's "
            "libibverbs (Debian's libibverbs1)."
        ) from error
    return str(Path(store.__file__ or "").with_name("mooncake_master"))


def _wait_until_listening(log: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex((_HOST, _PORT)):
                return
        time.sleep(0.02)
    raise RuntimeError(f"Mooncake's master did not start; see {log}")


def _export_settings(directory: Path) -> None:
    """Set the variables that TorchSpec's connector and vLLM's MooncakeStoreConnector read."""
    (file := directory / "mooncake.json").write_text(json.dumps(SETTINGS))
    names = {"master_server_address": "master_server"}
    variables = {names.get(key, key): value for key, value in SETTINGS.items()}
    variables |= {"config_path": str(file), "host_buffer_size": 128 << 20, "enable_gpu_direct": 0}
    os.environ.update({f"MOONCAKE_{key.upper()}": str(value) for key, value in variables.items()})
