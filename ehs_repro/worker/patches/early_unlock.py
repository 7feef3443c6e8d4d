"""Fault: make the connector release a file's lock before it writes the file.

The case `eager` detects this fault.
"""

import os
from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "_write_tensors")
def unlock_first(write: Any, _: Any, tensors: Any, event: Any, path: str, lock: int) -> None:
    os.close(lock)
    write(tensors, event, path, None)
