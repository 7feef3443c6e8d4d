"""Fault: padding's slot -1 indexes the last slot, as before the upstream fix."""

import torch
from vllm.model_executor.models import extract_hidden_states as extraction

from ehs_repro.worker.releases import by_slot


def write_every_row(rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    blocks = by_slot(cache)
    blocks[slots // blocks.shape[1], slots % blocks.shape[1]] = rows


extraction.basic_cache = write_every_row
