"""Decorators that register the CPU implementation of a compiled vLLM operator.

An implementation is ignored if the vLLM under test does not define its operator.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..cuda.launches import as_kernel, launch_on_host

Function = TypeVar("Function", bound=Callable[..., Any])

CPU_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}
"""The registered implementations by operator name, such as `_C::rms_norm`."""


def binding(name: str) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the host code of vLLM's compiled operator `name`.

    The function replaces the operator's C++ entry point. It receives CUDA tensors, and must
    allocate its own outputs and launch its own kernels.
    """

    def register(function: Function) -> Function:
        CPU_IMPLEMENTATIONS[name] = as_kernel(function)
        return function

    return register


def kernel(name: str) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the kernel of vLLM's compiled operator `name`.

    The function runs as one launch. It receives CPU views of the CUDA tensors and writes its
    results in place, and the operator returns None.
    """

    def register(function: Function) -> Function:
        binding(name)(functools.partial(launch_on_host, function))
        return function

    return register
