"""The folders that hold a run's logs and saved files."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from ..errors import InputError

_KEPT_SECONDS = 7 * 24 * 3600
_NAMES = "ehs-repro-????????-??????-*"
_MARK = ".removed-when-old"
"""Only a run with no --work-dir has it, and holds its lock until it ends."""


def new_run_directory(work_dir: Path | None) -> Path:
    """Always a new folder, so that no older file is overwritten or taken for a result."""
    try:
        if work_dir:
            work_dir.mkdir(parents=True, exist_ok=True)
        prefix = time.strftime("ehs-repro-%Y%m%d-%H%M%S-")
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=work_dir)).absolute()
    except OSError as error:
        raise InputError(f"--work-dir {work_dir} cannot be used: {error.strerror}.") from error
    if not work_dir:
        fcntl.flock(os.open(folder / _MARK, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
        for other in folder.parent.glob(_NAMES):
            with contextlib.suppress(OSError):  # It is unmarked, in use, or somebody else's.
                _remove_if_old(other)
    return folder


def _remove_if_old(folder: Path) -> None:
    status = folder.lstat()
    if status.st_uid != os.getuid() or time.time() - status.st_mtime < _KEPT_SECONDS:
        return
    with (folder / _MARK).open("r+b") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not any(folder.rglob(_NAMES)):  # Or else it has served as a --work-dir.
            shutil.rmtree(folder)
