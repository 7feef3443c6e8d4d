"""Stub objects and modules, which raise NoStandInError for any attribute they do not implement."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .errors import NoStandInError

HIDDEN_PACKAGES = (
    "cutlass",
    "flashinfer",
    "humming",
    "tilelang",
    "vllm.cumem_allocator",
    "vllm.third_party.triton_kernels",
)
"""Packages that are made to look uninstalled, because they compile kernels or call the driver.

vLLM then uses the same fallbacks as on a machine without them.
"""

provided_modules: set[str] = set()
"""The names of the stub modules that `provide_module` has created."""


class Stub:
    """Base class for an object that replaces one from torch, Triton or vLLM.

    Reading an attribute that the stub does not define raises NoStandInError.
    """

    stands_for = "an object"
    """The name of the replaced object, for error messages."""

    def __getattr__(self, name: str) -> Any:
        raise NoStandInError.naming(f"{self.stands_for}.{name}")


def make_stub(what: str, /, **members: Any) -> Any:
    """Return a stub that has only `members` as attributes. Errors refer to it as `what`."""
    stub = Stub()
    vars(stub).update(members, stands_for=what)
    return stub


def provide_module(name: str, /, **members: Any) -> None:
    """Make `import name` return a stub module that has only `members` as attributes.

    Reading any other attribute raises NoStandInError.
    """

    def refuse(member: str) -> None:
        raise NoStandInError.naming(f"{name}.{member}")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=refuse, __spec__=ModuleSpec(name, None))
    sys.modules[name] = module
    provided_modules.add(name)
