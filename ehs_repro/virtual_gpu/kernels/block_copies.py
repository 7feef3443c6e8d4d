"""The operators that copy KV cache blocks between the GPU and the CPU, for offloading."""

from typing import Any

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


@binding("_C_cache_ops::swap_blocks")
def _swap_blocks(source: Tensor, destination: Tensor, *arguments: Any) -> None:
    """Copy blocks from `source` to `destination`, as the rows (from, to) of a CPU table say.

    The table is the last argument. Newer releases pass the bytes in a block before it, and older
    ones take that from the source's first stride.
    """
    *given, mapping = arguments
    if not (mapping.is_cpu and (source.is_cuda or destination.is_cuda)):
        raise CudaError("swap_blocks needs its block mapping on the CPU, and one cache on the GPU")
    size = given[0] if given else source.stride(0) * source.itemsize
    pairs = mapping.tolist()
    copy_batch(
        [destination.data_ptr() + block * size for _, block in pairs],
        [source.data_ptr() + block * size for block, _ in pairs],
        [size] * len(pairs),
        in_any_order=False,
    )
