"""Fault: a slot that already holds a row is not written again."""

from typing import Any

import torch
from vllm.model_executor.models import extract_hidden_states as extraction

from ehs_repro.worker.planting import around
from ehs_repro.worker.releases import by_slot


@around(extraction, "basic_cache")
def write_empty_slots(
    write: Any, rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    blocks = by_slot(cache)
    empty = blocks[slots // blocks.shape[1], slots % blocks.shape[1], 0, 0] == 0
    write(rows[empty], cache, slots[empty])
