"""Helpers for patches that plant a fault."""

from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu.replacing import around

__all__ = ["alter_rows", "around"]


def alter_rows(alter: Callable[[torch.Tensor], None]) -> None:
    """Let `alter` change a copy of each batch, [rows, layers, hidden], before it is cached."""
    from vllm.model_executor.models import extract_hidden_states

    @around(extract_hidden_states, "basic_cache")
    def write_altered(write: Any, rows: torch.Tensor, *rest: torch.Tensor) -> None:
        altered = rows.clone()
        alter(altered)
        write(altered, *rest)
