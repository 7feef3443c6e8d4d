"""The location of the cache folder, and helpers for writing files safely."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError


def cache_root() -> Path:
    """Return the harness's cache folder: $EHS_REPRO_CACHE, or the user's cache directory."""
    from platformdirs import user_cache_path

    given = os.environ.get("EHS_REPRO_CACHE")
    return Path(given).absolute() if given else user_cache_path("ehs-repro")


def check_writable(path: Path) -> None:
    """Raise InputError if `path` cannot be written. Call this before starting a long run."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(
            f"{path} cannot be written: it is read-only, or {folder} is not a writable folder."
        )


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file so that a reader sees the old content or the new, never a partial file."""
    if path.exists() and not path.is_file():
        # A pipe or a device cannot be replaced by a rename, so write to it directly.
        with path.open("wb") as file:
            return file.writelines(pieces)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
