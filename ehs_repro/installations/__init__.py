"""Locates the vLLM under test, and installs it if necessary.

It can be the vLLM in the harness's environment, the vLLM of another interpreter, a release from the
package index, a wheel or a source checkout.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from ..errors import InputError
from . import checkouts, environments, index, slim
from .environments import Progress

NEWEST_TESTED = "0.36.0"


@dataclass(frozen=True)
class Installation:
    """The vLLM under test, and the Python interpreter that runs it."""

    python: Path
    version: str
    overlay: Path | None = None
    """For a wheel or checkout: a folder whose `vllm` package shadows the environment's own."""
    torch: Path | None = None
    """The folder of the environment's `torch` package, if it has one."""

    def package(self) -> Path:
        """Return the folder that `import vllm` loads."""
        return self.overlay / "vllm" if self.overlay else checkouts.installed_package(self.python)


def is_path(vllm: str) -> bool:
    """Return whether a `--vllm` value is the path of a wheel or checkout, rather than a release."""
    return (
        os.sep in vllm
        or vllm.endswith(".whl")
        or (vllm != "latest" and not vllm[:1].isdigit() and Path(vllm).exists())
    )


def release_for(vllm: str) -> str:
    """Return the vLLM release whose environment runs this `--vllm` value.

    "latest" is looked up on the package index. For a wheel or checkout, return the newest release
    that is not later than the version of that wheel or checkout.
    """
    if is_path(vllm):
        with checkouts.unpacked(Path(vllm)) as source:
            return checkouts.nearest_release(source)
    return str(index.resolve(vllm))


@contextmanager
def open_installation(
    vllm: str | None,
    python: str | None,
    progress: Progress,
    base: str | None = None,
    full: bool = False,
) -> Iterator[Installation]:
    """Yield the vLLM installation that `--vllm`, `--python` and `--base` select.

    The installation is downloaded if necessary. `base` is the release whose environment a wheel or
    checkout runs in. `full` asks for an environment that includes the GPU libraries. A cached
    environment is locked against removal until the block exits.
    """
    if vllm is None:
        interpreter = _find_interpreter(python) if python else Path(sys.executable)
        yield _inspect_interpreter(interpreter)
    elif is_path(vllm):
        with (
            checkouts.unpacked(Path(vllm)) as source,
            open_installation(
                None if python else _base_release(source, base, full), python, progress, full=full
            ) as under,
            checkouts.overlay(source, under.python) as overlay,
        ):
            version = f"{Version(under.version).public}+checkout"
            if Path(vllm).is_file():
                version = str(checkouts.stated_version(source) or version)
            yield replace(under, version=version, overlay=overlay)
    elif python:
        raise InputError("--python and --vllm RELEASE each choose a vLLM; give only one.")
    else:
        with environments.using(release_for(vllm), progress, full) as interpreter:
            yield _inspect_interpreter(interpreter)


def _base_release(source: Path, base: str | None, full: bool) -> str | None:
    """Return the release whose environment a wheel or checkout should run in.

    That is `base` if given, and otherwise the newest release that is not later than the source's
    version. None means to use the environment that ehs-repro itself runs in, because it already has
    that release and, when `full` is set, the GPU libraries.
    """
    release = base or checkouts.nearest_release(source)
    too_slim = full and slim.is_slim(Path(sys.prefix))
    return None if release == environments.local_release() and not too_slim else release


def _find_interpreter(given: str) -> Path:
    found = shutil.which(Path(given) / "bin" / "python" if Path(given).is_dir() else given)
    if found is None:
        raise InputError(
            f"--python {given} is not a program that can be run. "
            "Give a Python interpreter or a virtual environment's folder."
        )
    # Do not resolve symlinks: a virtual environment's Python links to the base interpreter.
    return Path(found).absolute()


def _inspect_interpreter(python: Path) -> Installation:
    """Ask an interpreter for its vLLM version and torch folder, without importing either."""
    code = (
        "import importlib.metadata as m, importlib.util as u; "
        "print(m.version('vllm'), getattr(u.find_spec('torch'), 'origin', ''))"
    )
    try:
        asked = subprocess.run(
            [python, "-E", "-B", "-c", code], capture_output=True, text=True, cwd="/", timeout=60
        )
        version, _, torch = asked.stdout.strip().partition(" ")
        return Installation(
            python, str(Version(version)), torch=Path(torch).parent if torch else None
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise InputError(
            f"{python} has no vLLM, or failed when asked for vLLM's version. Check that it runs "
            "and install vLLM there, or name a release with --vllm."
        ) from error
