"""Replaces the parts of vLLM that use the hardware directly, and not through torch or Triton.

This package also turns off vLLM's kernel warm-up, Inductor code generation and fusion passes.
"""

import os
import sys
from types import ModuleType
from typing import Any

from ..replacing import around, module_exists, when_imported
from ..stubs import HIDDEN_PACKAGES
from . import (
    compiler,
    generated_kernels,
    humming_experts,
    hyper_connections,
    mapped_memory,
    message_queues,
    nccl,
    v0_engine,
    warm_up,
)

_FLAGS_THAT_NEED_HIDDEN_PACKAGES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_KIMI_K3_GEMM_AR")


def _silence_missing_packages(import_utils: ModuleType) -> None:
    """Make vLLM's `_has_module` return False at once if the top-level package is missing.

    vLLM would otherwise log a traceback for each submodule of a hidden or uninstalled package.
    """

    @around(import_utils, "_has_module", optional=True)
    def has_module(original: Any, name: str) -> bool:
        return module_exists(name.partition(".")[0]) and original(name)


def install() -> None:
    if not module_exists("vllm"):
        return
    if not module_exists("vllm.v1"):
        v0_engine.install()
        return
    sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))  # type: ignore[arg-type]
    for flag in _FLAGS_THAT_NEED_HIDDEN_PACKAGES:
        os.environ.setdefault(flag, "0")
    when_imported("vllm.utils.import_utils")(_silence_missing_packages)
    for part in (
        compiler,
        generated_kernels,
        humming_experts,
        hyper_connections,
        mapped_memory,
        message_queues,
        nccl,
        warm_up,
    ):
        part.install()
