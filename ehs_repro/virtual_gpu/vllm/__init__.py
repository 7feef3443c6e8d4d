"""The few places where vLLM reaches the hardware by itself, not through torch or Triton."""

import os
import sys

from ..replacing import module_exists
from . import compiler, mapped_memory, v0_engine, warm_up

# Each compiles kernels or calls the driver. vLLM picks what it would where they are absent.
HIDDEN_PACKAGES = ("flashinfer", "tilelang", "vllm.cumem_allocator")


def install() -> None:
    if not module_exists("vllm"):
        return
    if not module_exists("vllm.v1"):
        v0_engine.install()
        return
    sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))  # type: ignore[arg-type]
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    for part in (compiler, mapped_memory, warm_up):
        part.install()
