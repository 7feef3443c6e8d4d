"""The operator that copies KV cache blocks between the GPU and the CPU, for offloading."""

import torch
from torch import Tensor

from ..cuda.batch_copies import copy_batch
from ..errors import CudaError
from .registry import binding


@binding("_C_cache_ops::swap_blocks_batch")
def _swap_blocks_batch(
    sources: Tensor, destinations: Tensor, sizes: Tensor, is_src_access_order_any: bool = False
) -> None:
    """Copy `sizes[i]` bytes from the address `sources[i]` to the address `destinations[i]`.

    The host reads the three tensors during the call, so they may be reused once it returns.
    """
    for name, table in (("src_ptrs", sources), ("dst_ptrs", destinations), ("sizes", sizes)):
        if not table.is_cpu or table.dtype != torch.int64 or len(table) != len(sources):
            raise CudaError(f"{name} must be a CPU tensor of int64, with one entry for each copy")
    copy_batch(destinations.tolist(), sources.tolist(), sizes.tolist(), is_src_access_order_any)
