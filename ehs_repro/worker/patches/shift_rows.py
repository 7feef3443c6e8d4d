"""Fault: each row of a batch is stored in the next row's slot."""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def corrupt(rows: torch.Tensor) -> None:
    rows.copy_(rows.roll(1, dims=0))
