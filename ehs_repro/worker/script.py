"""Prepares an interpreter that `ehs-repro exec` started, without importing torch itself.

A script may set variables before it imports torch or vLLM, so each is prepared only
once the script has imported it.
"""

import importlib.abc
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..variable_names import DEVICE_VARIABLE, PATCHES_VARIABLE


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                self._then()

            spec.loader.exec_module = execute_and_prepare
        return spec


def _install_virtual_gpu() -> None:
    from .. import virtual_gpu
    from ..virtual_gpu import pretence

    # Scripts choose a card with this. Here it must be empty, or vLLM turns Triton off.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    virtual_gpu.install()
    pretence.install()


def _apply_patches() -> None:
    for path in json.loads(os.environ[PATCHES_VARIABLE]):
        runpy.run_path(path)


def prepare() -> None:
    if os.environ[DEVICE_VARIABLE] == "virtual":
        sys.meta_path.insert(0, _AfterImport("torch", _install_virtual_gpu))
    sys.meta_path.insert(0, _AfterImport("vllm", _apply_patches))
