"""The few places where vLLM reaches the hardware by itself, not through torch or Triton."""

import os
import sys

from ..cuda import device
from ..replacing import module_exists
from . import compiler, generated_kernels, mapped_memory, message_queues, nccl, v0_engine, warm_up

# Each compiles kernels or calls the driver. vLLM picks what it would where they are absent.
HIDDEN_PACKAGES = ("cutlass", "flashinfer", "tilelang", "vllm.cumem_allocator")
_NEED_HIDDEN_PACKAGES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_KIMI_K3_GEMM_AR")


def become(card: str) -> None:
    """Act as another card, in a process that has imported vLLM but built no engine."""
    from vllm.platforms import current_platform

    device.PROPERTIES.major, device.PROPERTIES.minor = device.CAPABILITIES[card]
    getattr(current_platform.get_device_capability, "cache_clear", lambda: None)()


def install() -> None:
    if not module_exists("vllm"):
        return
    if not module_exists("vllm.v1"):
        v0_engine.install()
        return
    sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))  # type: ignore[arg-type]
    for switch in _NEED_HIDDEN_PACKAGES:
        os.environ.setdefault(switch, "0")
    for part in (compiler, generated_kernels, mapped_memory, message_queues, nccl, warm_up):
        part.install()
