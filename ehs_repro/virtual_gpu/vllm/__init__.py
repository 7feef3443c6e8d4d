"""Replaces the parts of vLLM that use the hardware directly, and not through torch or Triton.

This package also turns off vLLM's kernel warm-up and Inductor's code generation. Each of its
modules has an `install` function.
"""

import importlib
import pkgutil

from ..replacing import module_exists
from . import packages, v0_engine


def install() -> None:
    if not module_exists("vllm"):
        return
    if not module_exists("vllm.v1"):
        v0_engine.install()
        return
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    for part in dict.fromkeys([packages, *map(importlib.import_module, names)]):
        if part is not v0_engine:
            part.install()
