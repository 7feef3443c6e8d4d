"""Fault: overwrite each tensor-parallel rank's share of a batch's rows with the previous rank's.

With two ranks, the saved hidden states hold the first rank's rows twice. The case
`sequence-parallel` detects this fault.
"""

import torch
from vllm.distributed import get_tensor_model_parallel_world_size

from ehs_repro.worker.planting import alter_rows


def repeat_previous_shard(rows: torch.Tensor) -> None:
    shard = -(-len(rows) // get_tensor_model_parallel_world_size())
    rows[shard:] = rows[: len(rows) - shard].clone()


alter_rows(repeat_previous_shard)
