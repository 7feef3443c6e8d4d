"""FlashInfer's autotuner and its checks of the GPU. A CPU implementation has nothing to tune."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..environment import gpu_model
from ..paths_taken import denied
from ..stubs import Stub
from .registry import provides


@provides("flashinfer.autotuner.AutoTuner")
class AutoTuner(Stub):
    """The process's autotuner. Some models take another code path while it is tuning."""

    stands_for = "flashinfer.autotuner.AutoTuner"
    is_tuning_mode = False

    @classmethod
    def get(cls) -> "AutoTuner":
        return _tuner


_tuner = AutoTuner()


@provides("flashinfer.autotuner.autotune", "flashinfer.autotune")
@contextlib.contextmanager
def autotune(tune_mode: bool = True, *args: Any, **kwargs: Any) -> Iterator[None]:
    was_tuning = _tuner.is_tuning_mode
    _tuner.is_tuning_mode = was_tuning or tune_mode
    try:
        yield
    finally:
        _tuner.is_tuning_mode = was_tuning


@provides("flashinfer.jit.core.check_cuda_arch")
def check_cuda_arch() -> None:
    """Do nothing. FlashInfer raises here only for GPUs that are older than any emulated one."""


@provides("flashinfer.cute_dsl.utils.is_cute_dsl_available")
def is_cute_dsl_available() -> bool:
    return True


@provides("flashinfer.utils.is_sm100a_supported")
def is_sm100a_supported(device: torch.device) -> bool:
    return gpu_model() == "b200"


@provides("flashinfer.comm.mnnvl.is_multicast_supported")
def is_multicast_supported(device_idx: int) -> bool:
    """Return False. Models ask this before they set up all-reduce kernels of their own."""
    return denied("the model's own collectives over NVLink multicast")


@provides("flashinfer.comm.mnnvl.all_ranks_agree")
def all_ranks_agree(comm: Any, local: bool) -> bool:
    """Return `local`, which is the same on every rank because all have the same GPU model."""
    return local
