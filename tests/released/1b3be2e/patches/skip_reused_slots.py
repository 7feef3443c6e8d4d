"""Fault: a slot that already holds a row is not written again."""

from typing import Any

import torch

from ehs_repro.worker.compat.releases import by_slot, learn_cache_layout
from ehs_repro.worker.planting import around, extraction_module

learn_cache_layout()  # It is learnt from a write, so before that is wrapped.


@around(extraction_module(), "basic_cache")
def write_empty_slots(
    write: Any, rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    blocks = by_slot(cache)
    empty = blocks[slots // blocks.shape[1], slots % blocks.shape[1], 0, 0] == 0
    write(rows[empty], cache, slots[empty])
