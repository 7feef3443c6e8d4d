"""Fault: one saved value in each batch is too large by 1.

The case `eager` detects this fault.
"""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def corrupt(rows: torch.Tensor) -> None:
    rows[0, -1, 7] += 1
