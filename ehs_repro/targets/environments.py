"""The per-user cache of environments, one for each release."""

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
_COMPLETE = "ehs-repro-complete"  # Written last. Without it, a folder is only debris.

Progress = Callable[[str], AbstractContextManager[Callable[[str], None]]]
"""Announces a task, and gives a function that shows how it is going."""


class InstallError(InputError):
    pass


def path_of(release: str) -> Path:
    return cache_root() / "envs" / release


def is_installed(release: str) -> bool:
    folder = path_of(release)
    return (folder / _COMPLETE).exists() and (folder / "bin" / "python").exists()


def beside() -> str | None:
    """The release that is installed with the harness itself."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("vllm")
    return None


def _can_be_slim(release: str) -> bool:
    return Version(release) >= Version("0.17")


def install_bytes(release: str, full: bool = False) -> int:
    """The most that it takes while it is installed."""
    return _SLIM_BYTES if _can_be_slim(release) and not full else _FULL_BYTES


def present() -> list[str]:
    """Complete or not."""
    return sorted((path.name for path in path_of("").glob("[0-9]*") if path.is_dir()), key=Version)


def disk_usage(folders: Iterable[Path]) -> int:
    """Environments share files through hard links, which count once."""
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
    if (free := free_bytes()) < (needed := install_bytes(release, full)):
        raise InputError(
            f"vLLM {release} needs up to {needed // GIGABYTE} GB, but {cache_root()} has "
            f"{free / GIGABYTE:.1f} GB free. Remove environments with `ehs-repro envs`, "
            "or point EHS_REPRO_CACHE at a larger disk."
        )


def _lock(release: str) -> FileLock:
    return FileLock(cache_root() / "locks" / f"{release}.lock")


@contextmanager
def using(release: str, progress: Progress, full: bool = False) -> Iterator[Path]:
    """The release's interpreter, installed if need be. A full one serves for a slim one too."""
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
    """Old releases left their dependencies unbounded, so they get those of their own day."""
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
                release_downloads()


def _remove_unless_in_use(release: str) -> None:
    with (marker := path_of(release) / _COMPLETE).open("a") as in_use:
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise _in_use(release) from error
        marker.unlink()
        shutil.rmtree(path_of(release))


def _in_use(release: str) -> InputError:
    return InputError(f"vLLM {release} is in use by another run, and was kept.")


def remove(release: str) -> None:
    try:
        with _lock(release).acquire(timeout=0):
            _remove_unless_in_use(release)
    except TimeoutError as error:
        raise _in_use(release) from error


def release_downloads() -> None:
    """Drop uv's links to the files, without which removing an environment frees nothing."""
    for cache in ("uv", slim.CACHE):
        with suppress(UvError):  # Another install may hold the cache; the next removal gets it.
            run_uv("cache", "clean", cache=cache)
