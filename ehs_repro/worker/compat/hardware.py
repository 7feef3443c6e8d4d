"""The cards that vLLM sees, and whether they will do for a case."""

import torch

from ... import virtual_gpu
from ...cases import Case, needs_an_h100
from . import v0_engine
from .releases import UnsupportedError


def card() -> str:
    if virtual_gpu.is_active():
        return virtual_gpu.gpu_model()
    if v0_engine.is_target():
        return torch.cuda.get_device_name()
    from vllm.platforms import current_platform

    return current_platform.get_device_name()


def require_for(case: Case) -> None:
    if case.races and not virtual_gpu.is_active():
        raise UnsupportedError("the race checker is a part of the virtual GPU")
    if case.ranks > (cards := torch.cuda.device_count()):
        raise UnsupportedError(f"it needs {case.ranks} cards, and this machine has {cards}")
    if case.card == "h100":
        _require_an_h100("it")


def require_for_architecture(name: str) -> None:
    if needs_an_h100(name):
        _require_an_h100(name)


def _require_an_h100(who: str) -> None:
    from vllm.platforms import current_platform

    if not current_platform.has_device_capability(90):
        raise UnsupportedError(f"{who} needs an H100, and the card is {card()}")
