"""Releases before the V1 engine, whose Triton is too old to interpret and which need none."""

import os
from typing import Any

import torch

from ..cuda.device import TOTAL_BYTES
from ..replacing import lacking, replace, when_imported
from ..stubs import provide_module


def _blocks_that_fit(worker: Any) -> tuple[int, int]:
    """Its own profiling asserts that memory was used, and none is counted here."""
    share = TOTAL_BYTES * worker.cache_config.gpu_memory_utilization
    return int(share // worker.get_cache_block_size_bytes()), 0


def install() -> None:
    os.environ.pop("TRITON_INTERPRET", None)  # It breaks importing 0.6.
    os.environ["USE_LIBUV"] = "0"  # In torch 2.4, that store cannot take our loopback socket.
    if hasattr(torch.cuda.device_count, "cache_clear"):  # Torch 2.3 remembers that it found none.
        torch.cuda.device_count.cache_clear()
    when_imported("vllm.worker.worker")(
        lambda module: replace(module.Worker, determine_num_available_blocks=_blocks_that_fit)
    )
    # With no NVML to find a card through, 0.6 takes a platform that names none.
    when_imported("vllm.platforms", optional=True)(
        lambda module: replace(
            module.current_platform, get_device_capability=torch.cuda.get_device_capability
        )
    )
    # A separate package then, which links against the driver.
    names = ("flash_attn_varlen_func", "flash_attn_with_kvcache")
    provide_module("vllm_flash_attn", **{n: lacking(f"vllm_flash_attn.{n}") for n in names})
