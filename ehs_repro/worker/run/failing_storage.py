"""Simulates a full disk or a permission error in the connector's output folder.

The errors are injected in Python because real file permissions do not stop the root user.
"""

import errno
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from ...formats.events import Reached
from ..errors import StorageError
from ..planting import around_save
from ..process.event_log import emit

_CODES = {"full": errno.ENOSPC, "forbidden": errno.EACCES}


def fail_storage(folder: Path, how: str) -> None:
    """Make the connector's writes under `folder` fail. `how` is "full" or "forbidden"."""

    def refuse(path: object) -> NoReturn:
        emit(Reached(condition="storage-failure"))
        raise StorageError(_CODES[how], os.strerror(_CODES[how]), str(path))

    def on_open(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and str(arguments[0]).startswith(str(folder))
            and arguments[2] & os.O_CREAT
        ):
            refuse(arguments[0])

    around_save(lambda save, tensors, path: refuse(path))
    # Only a permission error also stops lock files, because a full disk still accepts an empty
    # file.
    if how == "forbidden":
        sys.addaudithook(on_open)
