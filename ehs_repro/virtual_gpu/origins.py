"""Says whose code a source file is, so that an error or a race is blamed on the right party.

Nothing here depends on the names of the project's own files. A module that needs special
treatment gives itself a role, which then moves with it.
"""

import enum
import functools
import os
import site
import sysconfig
from pathlib import Path


class Origin(enum.Enum):
    HARNESS = enum.auto()
    VIRTUAL_GPU = enum.auto()
    VLLM = enum.auto()
    PLUGIN = enum.auto()
    """The user's code: a patch, a connector or a script."""
    LIBRARY = enum.auto()
    """The standard library, an installed package, or generated code."""


class Role(enum.Enum):
    PATCH = enum.auto()
    """A patch that has been applied. It counts as the user's code even if we ship it."""
    INSTALLED_PLUGIN = enum.auto()
    """A package under test, which would otherwise count as a library."""
    RELAY = enum.auto()
    """Our code that only passes vLLM's calls on, so that an error in it is the caller's."""
    OVERHEAD = enum.auto()
    """Our code whose running time says nothing about whether vLLM hangs."""
    DEVICE = enum.auto()
    KERNEL = enum.auto()
    INTERPRETER = enum.auto()
    """The last three are the virtual GPU's device, its CPU kernels and its Triton interpreter."""


_VIRTUAL_GPU = Path(__file__).resolve().parent
_HARNESS = _VIRTUAL_GPU.parents[__name__.count(".") - 2]
_declared: list[tuple[Path, Role]] = []


def declare_role(path: str, *roles: Role) -> None:
    """Give roles to a file, or to a whole package if `path` is its `__init__.py`."""
    file = Path(path).resolve()
    _declared.extend((file.parent if file.name == "__init__.py" else file, role) for role in roles)
    for cached in (roles_of, origin_of, only_relays):
        cached.cache_clear()


@functools.cache
def roles_of(filename: str) -> frozenset[Role]:
    file = Path(filename).resolve()
    return frozenset(role for path, role in _declared if file.is_relative_to(path))


@functools.cache
def package_root(filename: str, name: str) -> Path | None:
    """Return the folder of the top-level package of that name, if it holds the file."""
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
    path = Path(filename)
    if roles_of(filename) & {Role.PATCH, Role.INSTALLED_PLUGIN}:
        return Origin.PLUGIN
    if not path.is_absolute():  # Such as <string> or <frozen importlib._bootstrap>.
        return Origin.LIBRARY
    if path.resolve().is_relative_to(_HARNESS):
        is_virtual_gpu = path.resolve().is_relative_to(_VIRTUAL_GPU)
        return Origin.VIRTUAL_GPU if is_virtual_gpu else Origin.HARNESS
    if package_root(filename, "vllm"):
        return Origin.VLLM
    # The controller asks about the files of another environment too.
    is_installed = "site-packages" in path.parts or any(
        map(path.is_relative_to, _library_folders())
    )
    return Origin.LIBRARY if is_installed else Origin.PLUGIN


@functools.cache
def only_relays(filename: str) -> bool:
    """Return True for code that does what its caller asks, and so is never the one to name."""
    is_neutral = origin_of(filename) in (Origin.LIBRARY, Origin.VIRTUAL_GPU)
    return is_neutral or Role.RELAY in roles_of(filename)
