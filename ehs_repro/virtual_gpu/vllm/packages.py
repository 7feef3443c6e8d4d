"""Decides which of vLLM's optional kernel packages appear to be installed."""

import os
import sys
from types import ModuleType
from typing import Any

from .. import libraries
from ..environment import has_kernel_libraries
from ..replacing import around, module_exists, when_imported
from ..stubs import HIDDEN_PACKAGES, provide_module


def _silence_missing_packages(import_utils: ModuleType) -> None:
    """Make vLLM's `_has_module` return False at once if the top-level package is missing.

    vLLM would otherwise log a traceback for each submodule of a hidden or uninstalled package.
    """

    @around(import_utils, "_has_module", optional=True)
    def has_module(original: Any, name: str) -> bool:
        return module_exists(name.partition(".")[0]) and original(name)


def install() -> None:
    hidden = set(HIDDEN_PACKAGES)
    if has_kernel_libraries():
        hidden.remove("flashinfer")
        libraries.install()
        # Without FlashInfer's prebuilt binaries, vLLM would look for nvcc, and would send an HTTP
        # request to see whether it can download them.
        provide_module("flashinfer_cubin")
    else:
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    os.environ.setdefault("VLLM_KIMI_K3_GEMM_AR", "0")
    when_imported("vllm.utils.import_utils")(_silence_missing_packages)
