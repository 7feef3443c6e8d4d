"""Prepares an interpreter that `ehs-repro exec` started, without importing torch itself.

A script may set variables before it imports torch or vLLM, so each is prepared only
once the script has imported it.
"""

import json
import os
from types import ModuleType

from .. import virtual_gpu
from ..system.variable_names import DEVICE_VARIABLE, PATCHES_VARIABLE
from ..virtual_gpu.replacing import when_imported


def _apply_patches(vllm: ModuleType) -> None:
    if paths := json.loads(os.environ[PATCHES_VARIABLE]):
        from .patching import apply_patches

        apply_patches(paths)


def prepare() -> None:
    if os.environ[DEVICE_VARIABLE] == "virtual":
        when_imported("torch")(lambda torch: virtual_gpu.install())
    when_imported("vllm")(_apply_patches)
