"""Where the harness keeps things, and how it writes files that others read."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError


def cache_root() -> Path:
    from platformdirs import user_cache_path

    given = os.environ.get("EHS_REPRO_CACHE")
    return Path(given).absolute() if given else user_cache_path("ehs-repro")


def check_writable(path: Path) -> None:
    """Refuse at once what would otherwise fail after minutes of work."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"{path} cannot be written: {folder} is not a writable folder.")


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """A reader sees the old file or the new one, never a part of either."""
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as file:
            return file.writelines(pieces)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
