"""Makes the vLLM releases before the V1 engine run on the virtual GPU.

Their Triton is too old for the virtual GPU's interpreter, so Triton kernels cannot run. The test
cases for those releases need none.
"""

import os
from typing import Any

import torch

from ..cuda.device import TOTAL_BYTES
from ..replacing import replace, unimplemented, when_imported
from ..stubs import provide_module


def _blocks_that_fit(worker: Any) -> tuple[int, int]:
    """Return the numbers of GPU and CPU cache blocks, without vLLM's memory profiling.

    The GPU blocks fill the `gpu_memory_utilization` share of the memory, and there are no CPU
    blocks. The profiling asserts that the model used some memory, but the virtual GPU does not
    count any.
    """
    share = TOTAL_BYTES * worker.cache_config.gpu_memory_utilization
    return int(share // worker.get_cache_block_size_bytes()), 0


def install() -> None:
    os.environ.pop("TRITON_INTERPRET", None)  # vLLM 0.6 cannot be imported with this set.
    # In torch 2.4, the libuv TCPStore cannot use the socket that LoopbackStore passes to it.
    os.environ["USE_LIBUV"] = "0"
    # Torch 2.3 has already cached a device count of 0.
    if hasattr(torch.cuda.device_count, "cache_clear"):
        torch.cuda.device_count.cache_clear()
    when_imported("vllm.worker.worker")(
        lambda module: replace(module.Worker, determine_num_available_blocks=_blocks_that_fit)
    )
    # Without NVML, vLLM 0.6 selects a platform class that reports no compute capability.
    when_imported("vllm.platforms", optional=True)(
        lambda module: replace(
            module.current_platform, get_device_capability=torch.cuda.get_device_capability
        )
    )
    # In these releases, vllm_flash_attn is a separate package that links against the CUDA driver.
    names = ("flash_attn_varlen_func", "flash_attn_with_kvcache")
    provide_module("vllm_flash_attn", **{n: unimplemented(f"vllm_flash_attn.{n}") for n in names})
