"""Fault: make the connector keep a file's lock forever if writing the file fails.

The case `storage-full` detects this fault.
"""

import os
from typing import Any

from ehs_repro.worker.planting import around, connector


def write(original: Any, tensors: Any, event: Any, path: str, lock: int) -> None:
    original(tensors, event, path, None)
    os.close(lock)


around(connector(), "_write_tensors")(write)
connector()._write_tensors = staticmethod(connector()._write_tensors)
