"""Tells a user's script that CUDA is there, while libraries are still told the truth.

Scripts skip or stop without a GPU. torch, Triton and Transformers, told the same, would
go on to call the driver.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .stand_in import replace

_LIBRARIES = str(Path(torch.__file__).parents[1])


def _for_scripts(answer: object, truth: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any) -> Any:
        caller = sys._getframe(1)
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        is_library = package == "vllm" or caller.f_code.co_filename.startswith(_LIBRARIES)
        return truth(*args) if is_library else answer

    return ask


def install() -> None:
    for module in (torch.cuda, torch.accelerator):
        replace(
            module,
            is_available=_for_scripts(True, module.is_available),
            device_count=_for_scripts(1, module.device_count),
        )
    replace(torch.Tensor, is_cuda=property(_for_scripts(True, lambda tensor: False)))
