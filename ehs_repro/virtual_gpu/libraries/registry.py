"""Registers the CPU implementations of a kernel library, and serves them as importable modules.

Every other module and name of the library appears to exist too, because vLLM chooses its kernels by
looking for names. Using such a name raises NoStandInError, so a run never silently takes a path
that a real GPU would not.
"""

import functools
import importlib.abc
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from ..cuda.launches import as_kernel
from ..errors import NoStandInError
from ..paths_taken import code_paths
from ..stubs import provided_modules

Value = TypeVar("Value")

MEMBERS: dict[str, dict[str, Any]] = defaultdict(dict)
"""The registered functions, classes and constants, by module name and then by their own name."""


def provides(*names: str) -> Callable[[Value], Value]:
    """Return a decorator that registers a value under dotted names, such as `flashinfer.a.b`.

    Use it for classes, constants, and functions that only prepare data or answer a question.
    """

    def register(value: Value) -> Value:
        for name in names:
            module, _, member = name.rpartition(".")
            MEMBERS[module][member] = value
        return value

    return register


def library_kernel(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a function the host code of a library's kernel.

    The function receives CUDA tensors, and must allocate its own outputs and launch its own
    kernels. It is registered under each dotted name, and a call is recorded under the first.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        opaque = as_kernel(function)

        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            code_paths.library_kernels.add(names[0])
            return opaque(*args, **kwargs)

        return provides(*names)(recorded)

    return register


def reject_arguments(function: str, **arguments: Any) -> None:
    """Raise NoStandInError if any of the optional `arguments` of `function` is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NoStandInError.naming(f"{function} with the argument {name}")


class _Unimplemented(type):
    """The type of a library's name that has no CPU implementation.

    The name is a class, so that vLLM can import it and write it in a type annotation.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        raise NoStandInError.naming(cls.__name__)

    def __getattr__(cls, name: str) -> None:
        raise NoStandInError.naming(f"{cls.__name__}.{name}")


def _member(module: str, name: str) -> Any:
    """Return the attribute `name` of the library's `module`, which has no such registered value."""
    if name.startswith("__"):
        raise AttributeError(name)
    if any(f"{each}.".startswith(f"{module}.{name}.") for each in MEMBERS):
        return importlib.import_module(f"{module}.{name}")
    return _Unimplemented(f"{module}.{name}", (), {})


class _LibraryFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that creates the package `library` and any of its submodules."""

    def __init__(self, library: str) -> None:
        self._library = library

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == self._library
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(MEMBERS.get(name, {}), __getattr__=functools.partial(_member, name))


def install(library: str) -> None:
    """Make `import library` return the registered values, whether or not it is installed."""
    sys.meta_path.insert(0, _LibraryFinder(library))
    provided_modules.add(library)
