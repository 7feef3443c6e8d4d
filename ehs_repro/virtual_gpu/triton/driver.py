"""Stubs for Triton's CUDA driver, which reports GPU properties, and for autotuner timings."""

import math
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, driver

from ..cuda import device
from ..replacing import replace, returning
from ..stubs import make_stub


def _timings(tuner: Any, *arguments: Any, config: Any, grid: Any, **named: Any) -> list[float]:
    """Replace the Triton autotuner's benchmark: report the grid size of `config` as its time.

    The number is returned three times, as the median and two quantiles. On a GPU any configuration
    might win. This picks the one with the fewest programs, which is the fastest to interpret.
    """
    given = tuner.nargs | named | config.all_kwargs()
    try:
        programs = math.prod(map(int, grid(given) if callable(grid) else grid))
    # The grid function needs a value that a heuristic adds later. All configurations then tie, and
    # the first one wins.
    except KeyError:
        programs = 0
    return [programs] * 3


def install() -> None:
    gpu = device.PROPERTIES
    properties = {
        "max_shared_mem": device.SHARED_BYTES,
        "multiprocessor_count": gpu.multi_processor_count,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "warpSize": gpu.warp_size,
    }
    driver.set_active(
        make_stub(
            "CudaDriver",
            get_current_target=lambda: GPUTarget("cuda", 10 * gpu.major + gpu.minor, 32),
            get_current_device=lambda: device.current().index,
            get_current_stream=lambda index: torch.cuda.current_stream().cuda_stream,
            get_active_torch_device=device.current,
            get_device_interface=returning(torch.cuda),
            utils=make_stub("CudaUtils", get_device_properties=returning(properties)),
        )
    )
    replace(
        autotuner.Autotuner,
        _bench=_timings,
        check_disk_cache=lambda tuner, key, configurations, measure: measure(),
    )
