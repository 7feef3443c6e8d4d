"""Runs a vLLM wheel or an unbuilt source checkout in the environment of a published release."""

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import InputError
from ..virtual_gpu import is_build_product
from . import environments, index


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield the folder that contains the `vllm` package, extracting a wheel to a temporary one."""
    if not path.exists():
        raise InputError(f"--vllm {path} does not exist.")
    with tempfile.TemporaryDirectory(prefix="ehs-repro-wheel-") as scratch:
        root = path.absolute()
        if path.is_file():
            root = Path(scratch)
            try:
                with zipfile.ZipFile(path) as wheel:
                    wheel.extractall(root, [n for n in wheel.namelist() if not n.endswith(".so")])
            except zipfile.BadZipFile as error:
                raise InputError(f"--vllm {path} is not a wheel: {error}.") from error
        if not (root / "vllm" / "__init__.py").is_file():
            raise InputError(
                f"--vllm {path} has no vllm/__init__.py. Give a vLLM wheel or a checkout's root."
            )
        yield root


def stated_version(root: Path) -> Version | None:
    """Return the version in a source tree's latest git tag or its package metadata, if any."""
    if (root / ".git").exists():
        command = ["git", "-C", str(root), "describe", "--tags", "--abbrev=0", "--match", "v[0-9]*"]
        if tag := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return index.parse_release(tag)
    for pattern in ("vllm-*.dist-info/METADATA", "PKG-INFO", "vllm/_version.py"):
        for file in root.glob(pattern):
            stated = r"^(?:Version: |__version__ = (?:version = )?['\"])([^\s'\"]+)"
            if found := re.search(stated, file.read_text("utf-8"), re.MULTILINE):
                return index.parse_release(found[1])
    return None


def nearest_release(root: Path) -> str:
    """Return the newest available release that is not later than a source tree's version."""
    stated = stated_version(root)
    if stated:
        release = stated.base_version
        if release == environments.local_release() or environments.is_installed(release):
            return release
        if earlier := index.releases(SpecifierSet(f"<={release}")):
            return str(earlier[-1])
    raise InputError(
        f"{root} has no git tag or version that identifies an installable vLLM release to take "
        "its dependencies from. Fetch its git tags, or name the release with --base."
    )


def installed_package(python: Path) -> Path:
    """Return the folder of an interpreter's `vllm` package, without importing it."""
    code = "import importlib.util as u; print(u.find_spec('vllm').submodule_search_locations[0])"
    found = subprocess.run(
        [python, "-E", "-B", "-c", code], capture_output=True, text=True, cwd="/"
    )
    if found.returncode:
        raise InputError(f"{python} cannot find the vllm package. Install vLLM there.")
    return Path(found.stdout.strip())


@contextmanager
def overlay(root: Path, python: Path) -> Iterator[Path]:
    """Yield a temporary folder with a `vllm` package made of symbolic links.

    The links point to the files of the checkout in `root`. Build products such as compiled
    libraries, which an unbuilt checkout does not have, are linked from the vLLM that is installed
    for `python`.
    """
    release, source = installed_package(python), root / "vllm"
    files = {name: file for name, file in _files(release) if is_build_product(name)}
    files.update(_files(source))
    with tempfile.TemporaryDirectory(prefix="ehs-repro-overlay-") as folder:
        for name, file in files.items():
            link = Path(folder, "vllm", name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        yield Path(folder)


def _files(package: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and path of each file in a package, except .pyc files.

    Those are left out because Python would run a stale .pyc file whose source was edited within the
    same second.
    """
    for file in package.rglob("*"):
        if file.suffix != ".pyc" and file.is_file():
            yield str(file.relative_to(package)), file
