"""Prepares an interpreter that `ehs-repro exec` started, without importing torch itself.

A script may set variables before it imports torch or vLLM, so each is prepared only
once the script has imported it.
"""

import json
import os
from pathlib import Path
from types import ModuleType

from .. import virtual_gpu
from ..system import shared_memory
from ..system.variable_names import (
    DEVICE_VARIABLE,
    PATCHES_VARIABLE,
    RACES_VARIABLE,
    SCRATCH_VARIABLE,
)
from ..virtual_gpu.replacing import when_imported


def _apply_patches(vllm: ModuleType) -> None:
    if paths := json.loads(os.environ[PATCHES_VARIABLE]):
        from .patching import apply_patches

        apply_patches(paths)


def _install(torch: ModuleType) -> None:
    virtual_gpu.install()
    if path := os.environ.get(RACES_VARIABLE):
        from ..virtual_gpu.cuda import races
        from .compat.harmless_races import is_harmless

        def write_down(race: races.Race) -> None:
            if is_harmless(race):
                return
            with Path(path).open("a") as file:
                print(race.describe(lambda name, line: f"{name}:{line}"), file=file)

        races.enable(write_down)


def prepare() -> None:
    shared_memory.keep_in(Path(os.environ[SCRATCH_VARIABLE], "shared"))
    if os.environ[DEVICE_VARIABLE] == "virtual":
        when_imported("torch", optional=True)(_install)
    when_imported("vllm")(_apply_patches)
