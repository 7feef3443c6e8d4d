"""How a stand-in is declared. A release that lacks its operator never calls it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..cuda.launches import as_kernel, launch_on_host

Function = TypeVar("Function", bound=Callable[..., Any])

STAND_INS: dict[str, Callable[..., Any]] = {}


def binding(name: str) -> Callable[[Function], Function]:
    """An operator's host side. It gets device tensors, and allocates and launches for itself."""

    def register(function: Function) -> Function:
        STAND_INS[name] = as_kernel(function)
        return function

    return register


def kernel(name: str) -> Callable[[Function], Function]:
    """An operator that is one launch and returns nothing. It gets its tensors as host views."""

    def register(function: Function) -> Function:
        binding(name)(functools.partial(launch_on_host, function))
        return function

    return register
