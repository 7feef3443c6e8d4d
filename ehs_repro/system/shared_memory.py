"""Stores Python's shared memory in the run's own folder instead of /dev/shm.

A process that is killed then leaves nothing behind in /dev/shm.
"""

import os
from multiprocessing import shared_memory
from pathlib import Path
from types import SimpleNamespace


def keep_in(folder: Path) -> None:
    """Patch `multiprocessing.shared_memory` to create its segments as files in `folder`."""

    def path_of(name: str) -> Path:
        folder.mkdir(exist_ok=True)
        return folder / name.lstrip("/")

    vars(shared_memory).update(
        _posixshmem=SimpleNamespace(
            shm_open=lambda name, flags, mode: os.open(path_of(name), flags, mode),
            shm_unlink=lambda name: path_of(name).unlink(),
        ),
        resource_tracker=SimpleNamespace(register=lambda *_: None, unregister=lambda *_: None),
    )
