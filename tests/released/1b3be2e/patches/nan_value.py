"""Fault: one saved value of each batch is NaN."""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def spoil(rows: torch.Tensor) -> None:
    rows[0, -1, 7] = torch.nan
