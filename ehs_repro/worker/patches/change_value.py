"""Fault: add 1 to one hidden-state value in each batch, before the cache write.

The case `eager` detects this fault.
"""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def corrupt(rows: torch.Tensor) -> None:
    rows[0, -1, 7] += 1
