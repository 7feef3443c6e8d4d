"""Fault: store each row of a batch in the cache slot of the next row."""

import torch

from ehs_repro.worker.planting import alter_rows


@alter_rows
def corrupt(rows: torch.Tensor) -> None:
    rows.copy_(rows.roll(1, dims=0))
