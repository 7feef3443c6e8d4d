"""Identifies the GPUs that vLLM sees, and checks that they can run a case."""

import torch

from ... import virtual_gpu
from ...cases import Case, needs_an_h100
from . import v0_engine
from .releases import UnsupportedError


def gpu_model() -> str:
    """Return the name of the GPU model, whether virtual or real."""
    if virtual_gpu.is_active():
        return virtual_gpu.gpu_model()
    if v0_engine.is_in_use():
        return torch.cuda.get_device_name()
    from vllm.platforms import current_platform

    return current_platform.get_device_name()


def require_for(case: Case) -> None:
    """Raise UnsupportedError, which skips the case, if the available GPUs cannot run it.

    That happens if the case needs more GPUs than there are, needs a newer GPU model, or checks
    for races on a real GPU.
    """
    if case.races and not virtual_gpu.is_active():
        raise UnsupportedError(
            "the case checks for CUDA stream races, which is possible only with --device virtual"
        )
    if case.ranks > (gpus := torch.cuda.device_count()):
        raise UnsupportedError(f"the case needs {case.ranks} GPUs, but this machine has {gpus}")
    if case.card in ("h100", "b200"):
        _require_at_least(case.card, "the case")


def require_for_architecture(name: str) -> None:
    """Raise UnsupportedError if the architecture needs an H100 and the GPU is older."""
    if needs_an_h100(name):
        _require_at_least("h100", name)


def _require_at_least(card: str, subject: str) -> None:
    from vllm.platforms import current_platform

    if not current_platform.has_device_capability(virtual_gpu.GPU_MODELS[card]):
        needed = {"h100": "an H100", "b200": "a B200"}[card]
        raise UnsupportedError(f"{subject} needs {needed}, but the GPU is {gpu_model()}")
