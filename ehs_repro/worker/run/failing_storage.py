"""Makes the connector's folder full, or closed to it. As root, a real mode would stop nothing."""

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
    if how == "forbidden":  # A full disk still has room for an empty lock file.
        sys.addaudithook(on_open)
