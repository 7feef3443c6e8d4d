"""Sets up the virtual GPU and patches in an interpreter started by `ehs-repro exec`.

The user's script may set environment variables before it imports torch or vLLM. This module
therefore imports neither, and sets each up only once the script has imported it.
"""

import json
import os
from pathlib import Path
from types import ModuleType

from .. import virtual_gpu
from ..system import shared_memory
from ..system.variable_names import (
    PATCHES_VARIABLE,
    RACES_VARIABLE,
    SCRATCH_VARIABLE,
)


def _apply_patches(vllm: ModuleType) -> None:
    if paths := json.loads(os.environ[PATCHES_VARIABLE]):
        from .patching.applying import apply_patches

        apply_patches(paths)


def _record_races(torch: ModuleType) -> None:
    """Enable the CUDA stream race checker, and append each race to the file $EHS_REPRO_RACES.

    A race that is known to be harmless is left out.
    """
    from .compat.harmless_races import is_harmless

    def record(race: "virtual_gpu.Race") -> None:
        if not is_harmless(race):
            with Path(os.environ[RACES_VARIABLE]).open("a") as file:
                print(race.describe(lambda name, line: f"{name}:{line}"), file=file)

    virtual_gpu.RaceChecker(record).enable()


def _skip_inspection_subprocess(_: ModuleType) -> None:
    from .compat.registry import inspect_models_in_process

    inspect_models_in_process()


def prepare() -> None:
    """Arrange to set up the virtual GPU when torch is imported, and the patches when vLLM is.

    This also enables the race checker if it was requested, and keeps shared memory out of /dev/shm.
    The `sitecustomize` module that `ehs-repro exec` generates calls this function.
    """
    shared_memory.keep_in(Path(os.environ[SCRATCH_VARIABLE], "shared"))
    if virtual_gpu.is_active():
        virtual_gpu.install_on_import()
        if virtual_gpu.uses_fast_path("model-inspection"):
            registry = "vllm.model_executor.models.registry"
            virtual_gpu.when_imported(registry, optional=True)(_skip_inspection_subprocess)
        if os.environ.get(RACES_VARIABLE):
            virtual_gpu.when_imported("torch", optional=True)(_record_races)
    virtual_gpu.when_imported("vllm")(_apply_patches)
