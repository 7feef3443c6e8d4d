"""Fault: the captured states repeat the first rank's shard of rows in place of the next one.

The case `sequence-parallel` detects this fault.
"""

import torch
from vllm.distributed import get_tensor_model_parallel_world_size

from ehs_repro.worker.planting import alter_rows


def repeat_the_first(rows: torch.Tensor) -> None:
    shard = -(-len(rows) // get_tensor_model_parallel_world_size())
    rows[shard:] = rows[: len(rows) - shard].clone()


alter_rows(repeat_the_first)
