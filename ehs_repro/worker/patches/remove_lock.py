"""Fault: the connector's writer deletes the lock file that readers need to open."""

from pathlib import Path
from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "_write_tensors")
def tidy_up(write: Any, _: Any, tensors: Any, event: Any, path: str, lock: int) -> None:
    write(tensors, event, path, lock)
    Path(f"{path}.lock").unlink()
