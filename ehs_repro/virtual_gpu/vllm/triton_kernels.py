"""Provides the `triton_kernels` package on an H100 and a B200, where vLLM runs gpt-oss with it.

vLLM infers the package's version from the names that it lacks. So, unlike FlashInfer's modules,
these have only the names that are implemented.
"""

import sys

from ..environment import has_kernel_libraries
from ..libraries.registry import MEMBERS
from ..libraries.triton_kernels import PACKAGE
from ..stubs import provide_module


def _provide(name: str) -> None:
    """Create the module `name`, and the packages that contain it, unless they exist."""
    if name in sys.modules:
        return
    provide_module(name, **MEMBERS.get(name, {}))
    parent, _, child = name.rpartition(".")
    if parent:
        _provide(parent)
        setattr(sys.modules[parent], child, sys.modules[name])


def install() -> None:
    if has_kernel_libraries():
        for name in MEMBERS:
            if name.startswith(f"{PACKAGE}."):
                _provide(name)
