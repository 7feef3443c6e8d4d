"""A patch that saves the same values in the last column of every file, whatever the tokens."""

import torch

from ehs_repro.worker.planting import around_save


@around_save
def save(original, tensors, path):
    rows = tensors["hidden_states"].clone()
    stale = torch.randn(512, rows.shape[2], generator=torch.Generator().manual_seed(0))
    rows[:, -1] = stale[: len(rows)]
    original(tensors | {"hidden_states": rows}, path)
