"""Classifies source files by owner, so that an error or a race is blamed on the right code.

The classification does not depend on the names of ehs-repro's own files. A module that needs
special treatment calls `declare_role` on itself, so moving or renaming it changes nothing.
"""

import enum
import functools
import os
import site
import sysconfig
from pathlib import Path


class Origin(enum.Enum):
    """The owner of a source file: the harness, the virtual GPU, vLLM, the user or a library."""

    HARNESS = enum.auto()
    """Code in ehs-repro, other than the virtual GPU."""
    VIRTUAL_GPU = enum.auto()
    VLLM = enum.auto()
    PLUGIN = enum.auto()
    """The user's code: a patch, a connector or a script."""
    LIBRARY = enum.auto()
    """The standard library, an installed package, or generated code."""


class Role(enum.Enum):
    """A label for a source file or package, such as "a patch" or "a CPU version of a kernel".

    When an error, race or hang occurs in a file, its labels help to decide whether vLLM, the user's
    code, the harness or the virtual GPU is at fault. `declare_role` assigns the labels.
    """

    PATCH = enum.auto()
    """A file that changes vLLM for one run. It is the user's code even if ehs-repro ships it."""
    INSTALLED_PLUGIN = enum.auto()
    """An installed package that is under test, and would otherwise count as a library."""
    RELAY = enum.auto()
    """Harness code that only forwards vLLM's calls. An error inside it is blamed on the caller."""
    OVERHEAD = enum.auto()
    """Harness code that may be slow. Time spent in it is not evidence that vLLM hangs."""
    DEVICE = enum.auto()
    """The virtual GPU's implementation of CUDA memory, streams, graphs and torch operators."""
    KERNEL = enum.auto()
    """The virtual GPU's CPU implementations of vLLM's compiled kernels."""
    INTERPRETER = enum.auto()
    """The virtual GPU's Triton interpreter."""


_VIRTUAL_GPU = Path(__file__).resolve().parent
_HARNESS = _VIRTUAL_GPU.parents[__name__.count(".") - 2]
_declared: list[tuple[Path, Role]] = []


def declare_role(path: str, *roles: Role) -> None:
    """Label the file `path` with `roles`, which affect who is blamed for errors in that file.

    If `path` is an `__init__.py`, the roles apply to its whole package.
    """
    file = Path(path).resolve()
    _declared.extend((file.parent if file.name == "__init__.py" else file, role) for role in roles)
    for cached in (roles_of, origin_of, only_relays):
        cached.cache_clear()


@functools.cache
def roles_of(filename: str) -> frozenset[Role]:
    """Return the labels that `declare_role` gave to this file or to a package that contains it."""
    file = Path(filename).resolve()
    return frozenset(role for path, role in _declared if file.is_relative_to(path))


@functools.cache
def package_root(filename: str, name: str) -> Path | None:
    """Return the folder of the top-level package `name` if it contains the file, else None."""
    for folder in (each for each in Path(filename).parents if each.name == name):
        is_package, is_nested = (os.path.exists(f / "__init__.py") for f in (folder, folder.parent))
        if is_package and not is_nested:
            return folder
    return None


@functools.cache
def _library_folders() -> list[str]:
    return [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


@functools.cache
def origin_of(filename: str) -> Origin:
    """Return whether a file belongs to the harness, the virtual GPU, vLLM, the user or a library.

    `filename` is a path as it appears in a traceback.
    """
    path = Path(filename)
    if roles_of(filename) & {Role.PATCH, Role.INSTALLED_PLUGIN}:
        return Origin.PLUGIN
    if not path.is_absolute():  # Examples are <string> and <frozen importlib._bootstrap>.
        return Origin.LIBRARY
    if path.resolve().is_relative_to(_HARNESS):
        is_virtual_gpu = path.resolve().is_relative_to(_VIRTUAL_GPU)
        return Origin.VIRTUAL_GPU if is_virtual_gpu else Origin.HARNESS
    if package_root(filename, "vllm"):
        return Origin.VLLM
    # The controller also classifies files from the environment of the vLLM under test, which has
    # its own site-packages folder.
    is_installed = "site-packages" in path.parts or any(
        map(path.is_relative_to, _library_folders())
    )
    return Origin.LIBRARY if is_installed else Origin.PLUGIN


@functools.cache
def only_relays(filename: str) -> bool:
    """Return True if the file's code only acts for its caller, so a report should name the caller.

    That applies to libraries, the virtual GPU, and harness files that only forward vLLM's calls
    (Role.RELAY).
    """
    is_neutral = origin_of(filename) in (Origin.LIBRARY, Origin.VIRTUAL_GPU)
    return is_neutral or Role.RELAY in roles_of(filename)
