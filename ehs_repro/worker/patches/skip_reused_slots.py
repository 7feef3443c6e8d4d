"""Fault: skip the write to any hidden-state cache slot that already holds a row.

The cases `block-reuse` and `preemption` detect this fault.
"""

from typing import Any

import torch

from ehs_repro.worker.compat.releases import by_slot, learn_cache_layout
from ehs_repro.worker.planting import around_cache_write

# The layout is detected by calling the cache write, so do this before wrapping that function.
learn_cache_layout()


@around_cache_write
def write_empty_slots(
    write: Any, rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    blocks = by_slot(cache)
    empty = blocks[slots // blocks.shape[1], slots % blocks.shape[1], 0, 0] == 0
    write(rows[empty], cache, slots[empty])
