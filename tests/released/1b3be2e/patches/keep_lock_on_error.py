"""Fault: a write that fails never releases its lock."""

import os
from typing import Any

from ehs_repro.worker.planting import around, connector


def write(usual: Any, tensors: Any, event: Any, path: str, lock: int) -> None:
    usual(tensors, event, path, None)
    os.close(lock)


around(connector(), "_write_tensors")(write)
connector()._write_tensors = staticmethod(connector()._write_tensors)
