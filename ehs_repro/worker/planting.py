"""Helpers for patches that plant a fault."""

from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu.replacing import around
from .compat.storage import connector_module, extraction_module

__all__ = ["alter_rows", "around", "around_save", "connector"]


def alter_rows(alter: Callable[[torch.Tensor], None]) -> None:
    """Let `alter` change a copy of each batch, [rows, layers, hidden], before it is cached."""

    @around(extraction_module(), "basic_cache")
    def write_altered(write: Any, rows: torch.Tensor, *rest: torch.Tensor) -> None:
        altered = rows.clone()
        alter(altered)
        write(altered, *rest)


def connector() -> Any:
    """The class of vLLM's own connector."""
    return connector_module().ExampleHiddenStatesConnector


def around_save(wrapper: Callable[..., None]) -> None:
    """`wrapper(save, tensors, path)` takes the place of the connector's write to a file."""
    module = connector_module()
    around(module if hasattr(module, "save_file") else module.safetensors.torch, "save_file")(
        wrapper
    )
