"""Which vLLM to run: the installed one, another interpreter's, a release or a checkout."""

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
class Target:
    python: Path
    version: str
    overlay: Path | None = None
    """A folder whose `vllm` package is imported in place of the environment's."""
    torch: Path | None = None

    def package(self) -> Path:
        """The folder that `import vllm` reads."""
        return self.overlay / "vllm" if self.overlay else checkouts.installed_package(self.python)


def is_path(vllm: str) -> bool:
    return (
        os.sep in vllm
        or vllm.endswith(".whl")
        or (vllm != "latest" and not vllm[:1].isdigit() and Path(vllm).exists())
    )


def release_for(vllm: str) -> str:
    """The release whose environment this value of --vllm runs in."""
    if is_path(vllm):
        with checkouts.unpacked(Path(vllm)) as source:
            return checkouts.nearest_release(source)
    return str(index.resolve(vllm))


@contextmanager
def open_target(
    vllm: str | None,
    python: str | None,
    progress: Progress,
    base: str | None = None,
    full: bool = False,
) -> Iterator[Target]:
    """While the block runs, nothing can remove the target's environment."""
    if vllm is None:
        interpreter = _find_interpreter(python) if python else Path(sys.executable)
        yield _installed(interpreter)
    elif is_path(vllm):
        with (
            checkouts.unpacked(Path(vllm)) as source,
            open_target(
                None if python else _release_under(source, base, full), python, progress, full=full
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
            yield _installed(interpreter)


def _release_under(source: Path, base: str | None, full: bool) -> str | None:
    """None where the vLLM beside the harness will do."""
    release = base or checkouts.nearest_release(source)
    too_slim = full and slim.is_slim(Path(sys.prefix))
    return None if release == environments.beside() and not too_slim else release


def _find_interpreter(given: str) -> Path:
    found = shutil.which(Path(given) / "bin" / "python" if Path(given).is_dir() else given)
    if found is None:
        raise InputError(f"--python {given} is not a program that can be run.")
    return Path(found).absolute()  # Not resolved: a virtual environment's Python is a link.


def _installed(python: Path) -> Target:
    code = (
        "import importlib.metadata as m, importlib.util as u; "
        "print(m.version('vllm'), getattr(u.find_spec('torch'), 'origin', ''))"
    )
    try:
        asked = subprocess.run(
            [python, "-E", "-B", "-c", code], capture_output=True, text=True, cwd="/", timeout=60
        )
        version, _, torch = asked.stdout.strip().partition(" ")
        return Target(python, str(Version(version)), torch=Path(torch).parent if torch else None)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise InputError(
            f"{python} has no vLLM. Install it there, or name a release with --vllm."
        ) from error
