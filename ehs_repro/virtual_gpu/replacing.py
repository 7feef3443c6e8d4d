"""Helpers for monkeypatching, which raise RenamedError if the name to replace does not exist.

A plain `setattr` would silently do nothing useful after vLLM or torch renames a function.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from .errors import NoStandInError, RenamedError


@dataclass(frozen=True)
class IfPresent:
    """Marks a value for `replace` as optional: it is skipped if the attribute does not exist."""

    value: object


def replace(owner: object, **replacements: object) -> None:
    """Set the named attributes of `owner`. Raise RenamedError if one does not already exist.

    A value wrapped in `IfPresent` is skipped instead if its attribute does not exist.
    """
    for name, value in replacements.items():
        if hasattr(owner, name):
            setattr(owner, name, value.value if isinstance(value, IfPresent) else value)
        elif not isinstance(value, IfPresent):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise RenamedError(f"{where}.{name}")


def around(
    owner: object, name: str, optional: bool = False
) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that replaces `owner.name` with a wrapper.

    The wrapper is called as `wrapper(original, *args, **kwargs)`. If the attribute does not exist,
    RenamedError is raised, unless `optional` is set.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        original: Any = getattr(owner, name, None)

        def passing_through(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        passing_through.__name__ = name
        vars(passing_through)["original"] = original
        replace(owner, **{name: IfPresent(passing_through) if optional else passing_through})

    return install


def is_wrapper_call(frame: FrameType) -> bool:
    """Return True if `frame` belongs to the forwarding function that `around` installs.

    A TypeError raised in that frame means that the wrapper does not accept the caller's arguments.
    """
    outer = (each for each in around.__code__.co_consts if isinstance(each, CodeType))
    return any(frame.f_code in each.co_consts for each in outer)


def returning(value: object) -> Callable[..., Any]:
    """Return a function that accepts any arguments and returns `value`.

    Each call of `returning` creates a new function, because Dynamo rejects a function object that
    is installed under two different torch names.
    """
    return lambda *args, **kwargs: value


def unimplemented(what: str) -> Callable[..., Any]:
    """Return a function that raises NoStandInError for the feature `what` when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NoStandInError.naming(what)

    return refuse


def module_exists(name: str) -> bool:
    """Return True if the module can be found. Unlike `find_spec`, import no parent package."""
    package, *inner = name.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not inner:
        return spec is not None
    paths = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
    return any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)


def when_imported(
    name: str, optional: bool = False
) -> Callable[[Callable[[ModuleType], None]], None]:
    """Return a decorator whose function is called with the module `name` once that is imported.

    The function runs before the import statement returns, so `from name import x` sees what it
    replaced. If the module is already imported, the function runs at once. If the module does not
    exist, RenamedError is raised, unless `optional` is set.
    """

    def register(prepare: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            prepare(sys.modules[name])
        elif module_exists(name):
            _watcher().waiting.setdefault(name, []).append(prepare)
        elif not optional:
            raise RenamedError(name)

    return register


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """An import hook that runs the `when_imported` callbacks after a module has been executed."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)

        @around(spec.loader, "exec_module")
        def execute_and_prepare(execute: Any, module: ModuleType) -> None:
            execute(module)
            for prepare in self.waiting[name]:
                prepare(module)

        return spec


@functools.cache
def _watcher() -> _ImportWatcher:
    sys.meta_path.insert(0, watcher := _ImportWatcher())
    return watcher
