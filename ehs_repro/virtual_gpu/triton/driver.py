"""What Triton asks of its driver outside a launch: the card's kind, and timings."""

import math
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, driver

from ..cuda import device
from ..replacing import replace, returning
from ..stubs import stand_in_for


def _timings(tuner: Any, *arguments: Any, config: Any, grid: Any, **named: Any) -> list[float]:
    """A card may pick any configuration. That with the fewest programs is interpreted soonest."""
    given = tuner.nargs | named | config.all_kwargs()
    try:
        programs = math.prod(map(int, grid(given) if callable(grid) else grid))
    except KeyError:  # The grid reads what a later heuristic adds, so all tie and the first wins.
        programs = 0
    return [programs] * 3


def install() -> None:
    card = device.PROPERTIES
    properties = {
        "max_shared_mem": device.SHARED_BYTES,
        "multiprocessor_count": card.multi_processor_count,
        "max_num_regs": card.regs_per_multiprocessor,
        "warpSize": card.warp_size,
    }
    driver.set_active(
        stand_in_for(
            "CudaDriver",
            get_current_target=lambda: GPUTarget("cuda", 10 * card.major + card.minor, 32),
            get_current_device=lambda: device.current().index,
            get_current_stream=lambda index: torch.cuda.current_stream().cuda_stream,
            get_active_torch_device=device.current,
            get_device_interface=returning(torch.cuda),
            utils=stand_in_for("CudaUtils", get_device_properties=returning(properties)),
        )
    )
    replace(
        autotuner.Autotuner,
        _bench=_timings,
        check_disk_cache=lambda tuner, key, configurations, measure: measure(),
    )
