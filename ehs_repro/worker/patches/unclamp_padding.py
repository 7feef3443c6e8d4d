"""Fault: let padding rows (slot -1) overwrite the last cache slot, as before the upstream fix.

The case `graph-current` detects this fault.
"""

import torch

from ehs_repro.worker.planting import extraction_module
from ehs_repro.worker.releases import by_slot


def write_every_row(rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    blocks = by_slot(cache)
    blocks[slots // blocks.shape[1], slots % blocks.shape[1]] = rows


extraction_module().basic_cache = write_every_row
