"""Fault: make the connector delete each .lock file after the write, though readers must open it."""

from pathlib import Path
from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "_write_tensors")
def write_and_remove_lock_file(
    write: Any, _: Any, tensors: Any, event: Any, path: str, lock: int
) -> None:
    write(tensors, event, path, lock)
    Path(f"{path}.lock").unlink()
