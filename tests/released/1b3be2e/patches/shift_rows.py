"""Fault: each row of a batch is stored in the slot of the row after it."""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def spoil(rows: torch.Tensor) -> None:
    rows.copy_(rows.roll(1, dims=0))
