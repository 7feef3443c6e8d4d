"""The few places where vLLM reaches the hardware by itself, not through torch or Triton."""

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

_NEED_HIDDEN_PACKAGES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_KIMI_K3_GEMM_AR")


def _miss_packages_quietly(import_utils: ModuleType) -> None:
    """Asked for a part of a package that is hidden or left out, vLLM would log a traceback."""

    @around(import_utils, "_has_module", optional=True)
    def has_module(usual: Any, name: str) -> bool:
        return module_exists(name.partition(".")[0]) and usual(name)


def install() -> None:
    if not module_exists("vllm"):
        return
    if not module_exists("vllm.v1"):
        v0_engine.install()
        return
    sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))  # type: ignore[arg-type]
    for switch in _NEED_HIDDEN_PACKAGES:
        os.environ.setdefault(switch, "0")
    when_imported("vllm.utils.import_utils")(_miss_packages_quietly)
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
