"""Fix: drop the padding rows, whose slot is negative, before the hidden-state cache write."""

from typing import Any

import torch

from ehs_repro.worker.planting import around_cache_write


@around_cache_write
def write_real_rows(
    write: Any, rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    real = slots >= 0
    write(rows[real], cache, slots[real])
