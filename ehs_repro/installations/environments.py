"""Manages the per-user cache of virtual environments, one for each vLLM release."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from ..errors import InputError
from ..system.files import cache_root
from . import index, slim
from .uv import UvError, run_uv

GIGABYTE = 10**9
_FULL_BYTES, _SLIM_BYTES = 10 * GIGABYTE, 4 * GIGABYTE
# This marker file is written last. A folder without it is left over from an interrupted install.
_COMPLETE = "ehs-repro-complete"

Progress = Callable[[str], AbstractContextManager[Callable[[str], None]]]
"""Takes a task's description, and returns a context that yields a function for progress lines."""


class InstallError(InputError):
    """A vLLM release could not be installed into the cache."""


def path_of(release: str) -> Path:
    return cache_root() / "envs" / release


def is_installed(release: str) -> bool:
    folder = path_of(release)
    return (folder / _COMPLETE).exists() and (folder / "bin" / "python").exists()


def local_release() -> str | None:
    """Return the version of the vLLM in the harness's own environment, or None if it has none."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("vllm")
    return None


def _can_be_slim(release: str) -> bool:
    return Version(release) >= Version("0.17")


def install_bytes(release: str, full: bool = False) -> int:
    """Return the peak disk space for installing a release, with the GPU libraries if `full`.

    Releases before 0.17 are always installed with the GPU libraries.
    """
    return _SLIM_BYTES if _can_be_slim(release) and not full else _FULL_BYTES


def cached_releases() -> list[str]:
    """Return the releases that have a folder in the cache, including incomplete installs."""
    return sorted((path.name for path in path_of("").glob("[0-9]*") if path.is_dir()), key=Version)


def disk_usage(folders: Iterable[Path]) -> int:
    """Return the bytes that the folders use on disk, counting hard-linked files once."""
    blocks = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                status = os.lstat(f"{parent}/{name}")
                blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512


def free_bytes() -> int:
    cache_root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(cache_root()).free


def require_room(release: str, full: bool = False) -> None:
    """Raise InputError if the cache's disk has too little free space to install the release."""
    if (free := free_bytes()) < (needed := install_bytes(release, full)):
        raise InputError(
            f"vLLM {release} needs up to {needed // GIGABYTE} GB, but {cache_root()} has "
            f"{free / GIGABYTE:.1f} GB free. Remove environments with "
            "`ehs-repro envs --remove RELEASE`, or point EHS_REPRO_CACHE at a larger disk."
        )


def _lock(release: str) -> FileLock:
    return FileLock(cache_root() / "locks" / f"{release}.lock")


@contextmanager
def using(release: str, progress: Progress, full: bool = False) -> Iterator[Path]:
    """Yield a release's interpreter, installing it first if necessary.

    A shared file lock keeps other runs from removing the environment until the block exits. `full`
    requires an environment with the GPU libraries, and replaces a cached one that does not have
    them. Otherwise either kind is used.
    """
    lock = _lock(release)
    try:
        lock.acquire(timeout=0.5)
    except TimeoutError:
        with progress(f"Waiting for another run to install vLLM {release}."):
            lock.acquire()
    try:
        if full and is_installed(release) and slim.is_slim(path_of(release)):
            _remove_unless_in_use(release)
        if not is_installed(release):
            _install(release, progress, full or not _can_be_slim(release))
        in_use = (path_of(release) / _COMPLETE).open()
        fcntl.flock(in_use, fcntl.LOCK_SH)
    finally:
        lock.release()
    with in_use:
        yield path_of(release) / "bin" / "python"


def _requirements(release: Version, folder: Path) -> list[object]:
    """Return extra uv arguments that limit an old vLLM's dependencies to versions of its time.

    Releases before 0.6.2 need this, because they set no upper bounds on their dependencies. The
    list is empty for later releases.
    """
    if release >= Version("0.6.2"):
        return []
    # Nothing that the harness runs imports pyairports, and its index entry is not to be trusted.
    overrides = folder / "overrides.txt"
    overrides.write_text("pyairports; sys_platform == 'never'\n")
    day = "2024-06-20" if release < Version("0.5.1") else "2024-09-20"
    return ["--exclude-newer", day, "--overrides", overrides.as_uri(), "numpy<2", "setuptools"]


def _install(release: str, progress: Progress, full: bool) -> None:
    folder, version = path_of(release), Version(release)
    shutil.rmtree(folder, ignore_errors=True)
    python = index.python_for(version)
    require_room(release, full)
    size = f"up to {install_bytes(release, full) // GIGABYTE} GB"
    try:
        with progress(f"Installing vLLM {release} into {folder} ({size}).") as show:
            run_uv("venv", "--no-project", "--python", python, folder)
            if full:
                install = ["pip", "install", "--python", folder, "--compile-bytecode"]
                run_uv(*install, f"vllm=={release}", *_requirements(version, folder), on_line=show)
            else:
                slim.install(folder, f"vllm=={release}", show)
            (folder / _COMPLETE).touch()
    except (UvError, OSError) as error:
        raise InstallError(f"vLLM {release} could not be installed: {error}") from error
    finally:
        if not is_installed(release):
            shutil.rmtree(folder, ignore_errors=True)
            if free_bytes() < install_bytes(release, full):
                clean_download_caches()


def _remove_unless_in_use(release: str) -> None:
    with (marker := path_of(release) / _COMPLETE).open("a") as in_use:
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise _in_use(release) from error
        marker.unlink()
        shutil.rmtree(path_of(release))


def _in_use(release: str) -> InputError:
    return InputError(
        f"vLLM {release} is in use by another run of ehs-repro, so its environment was not "
        "removed. Try again when that run has finished."
    )


def remove(release: str) -> None:
    """Delete a release's environment. Raise InputError if another run is using it."""
    try:
        with _lock(release).acquire(timeout=0):
            _remove_unless_in_use(release)
    except TimeoutError as error:
        raise _in_use(release) from error


def clean_download_caches() -> None:
    """Empty uv's download caches.

    The caches hold hard links to each environment's files, so removing an environment frees no
    space until the caches are emptied.
    """
    for cache in ("uv", slim.CACHE):
        # Another install may have locked the cache. The next removal will then clean it.
        with suppress(UvError):
            run_uv("cache", "clean", cache=cache)
