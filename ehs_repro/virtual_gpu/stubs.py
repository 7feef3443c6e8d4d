"""Objects and modules that stand for real ones, and say so when asked for what they lack."""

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
"""Each compiles kernels or calls the driver. vLLM picks what it would where they are absent."""

provided_modules: set[str] = set()


class StandIn:
    """An object of the virtual GPU's that vLLM takes for a real one."""

    stands_for = "an object"

    def __getattr__(self, name: str) -> Any:
        raise NoStandInError.naming(f"{self.stands_for}.{name}")


def stand_in_for(what: str, /, **members: Any) -> Any:
    stand_in = StandIn()
    vars(stand_in).update(members, stands_for=what)
    return stand_in


def provide_module(name: str, /, **members: Any) -> None:
    """Make `import name` give a module that has only these members."""

    def refuse(member: str) -> None:
        raise NoStandInError.naming(f"{name}.{member}")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=refuse, __spec__=ModuleSpec(name, None))
    sys.modules[name] = module
    provided_modules.add(name)
