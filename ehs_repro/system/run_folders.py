"""Creates the folders that hold a run's logs and saved files, and removes old ones."""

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
"""A file that marks a run's folder for removal once it is old.

Only a run without --work-dir creates the file, and the run holds a lock on it until it ends.
"""


def new_run_directory(work_dir: Path | None) -> Path:
    """Create and return a new folder for one run.

    The folder is always new, so that no older file is overwritten or mistaken for a result. Without
    `work_dir`, also remove the week-old folders of earlier runs from the temporary folder.
    """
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
            with contextlib.suppress(OSError):
                # OSError means that the folder is unmarked, in use, or owned by another user.
                _remove_if_old(other)
    return folder


def _remove_if_old(folder: Path) -> None:
    """Remove an earlier run's folder if it belongs to this user and is over a week old.

    Raise OSError if the folder has no `.removed-when-old` file, or a run still holds a lock on that
    file. A folder that contains other run folders is kept.
    """
    status = folder.lstat()
    if status.st_uid != os.getuid() or time.time() - status.st_mtime < _KEPT_SECONDS:
        return
    with (folder / _MARK).open("r+b") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not any(folder.rglob(_NAMES)):
            # A folder that contains other run folders was used as a --work-dir, and is kept.
            shutil.rmtree(folder)
