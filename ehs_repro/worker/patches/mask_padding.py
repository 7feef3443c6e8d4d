"""Fix: drop the padding rows, whose slot is negative, before the hidden-state cache write."""

import torch

from ehs_repro.worker.planting import extraction_module

write = extraction_module().basic_cache


def write_real_rows(rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    real = slots >= 0
    write(rows[real], cache, slots[real])


extraction_module().basic_cache = write_real_rows
