"""Fix: drop rows whose slot is negative before the cache write."""

import torch
from vllm.model_executor.models import extract_hidden_states as extraction

write = extraction.basic_cache


def write_real_rows(rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    real = slots >= 0
    write(rows[real], cache, slots[real])


extraction.basic_cache = write_real_rows
