"""The weight layouts of FlashInfer's TensorRT-LLM kernels, and the functions that undo them.

vLLM reorders the weights once, with index tensors that it gets from FlashInfer. The kernels here
assume the real order, so weights that vLLM reorders incorrectly give wrong results, as on a GPU.
"""

from typing import Any

import torch
from torch import Tensor

from .registry import provides

_CORE = "flashinfer.fused_moe.core"


def _block_shape(rows: int, epilogue_tile_m: int) -> tuple[int, int, int]:
    """Return the shape in which the shuffle views `rows` rows, to swap the last two axes."""
    block = 16 if epilogue_tile_m % 128 else 32
    assert rows % block == 0, f"the weight has {rows} rows, which is not a multiple of {block}"
    return rows // block, 8, block // 8


def unshuffle_columns(product: Tensor, epilogue_tile_m: int = 128) -> Tensor:
    """Return the product with a shuffled weight matrix, with its columns in the original order."""
    blocks, outer, inner = _block_shape(product.shape[1], epilogue_tile_m)
    return product.unflatten(1, (blocks, inner, outer)).transpose(2, 3).flatten(1)


def from_block_layout(weight: Tensor) -> Tensor:
    """Return a BlockMajorK matrix, which is [column blocks, rows, block], as [rows, columns]."""
    return weight.transpose(0, 1).flatten(1)


@provides("flashinfer.utils.get_shuffle_matrix_a_row_indices")
def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """Return the source row of each row of the shuffled matrix."""
    rows, _ = input_tensor.shape
    return torch.arange(rows).view(_block_shape(rows, epilogue_tile_m)).transpose(1, 2).flatten()


@provides(
    "flashinfer.shuffle_matrix_a", "flashinfer.quantization.fp4_quantization.shuffle_matrix_a"
)
def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """Return the matrix with its rows in the order that a transposed matmul needs."""
    return input_tensor[get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)]


@provides("flashinfer.utils.get_shuffle_matrix_sf_a_row_indices")
def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """Return the source row of each row of a shuffled matrix of block scales."""
    assert input_tensor.dtype in (torch.uint8, torch.bfloat16) and num_elts_per_sf in (16, 32)
    assert len(input_tensor) % 128 == 0, "the rows of block scales must be a multiple of 128"
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


@provides(f"{_CORE}.get_reorder_rows_for_gated_act_gemm_row_indices")
def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    """Return row indices that alternate between the first and the second half of `x`."""
    rows, _ = x.shape
    return torch.arange(rows).view(2, -1).T.flatten()


@provides(
    "flashinfer.reorder_rows_for_gated_act_gemm",
    "flashinfer.fused_moe.reorder_rows_for_gated_act_gemm",
    f"{_CORE}.reorder_rows_for_gated_act_gemm",
)
def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """Return `x` with the rows of its two halves interleaved."""
    return x[get_reorder_rows_for_gated_act_gemm_row_indices(x)]


@provides("flashinfer.fused_moe.convert_to_block_layout", f"{_CORE}.convert_to_block_layout")
def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:
    """Return a matrix in the BlockMajorK layout, with blocks of `blockK` columns."""
    return input_tensor.unflatten(1, (-1, blockK)).transpose(0, 1).contiguous()


def _shuffled_rows(matrix: Tensor, epilogue_tile_m: int, num_elts_per_sf: int | None) -> Tensor:
    if num_elts_per_sf is None:
        return get_shuffle_matrix_a_row_indices(matrix, epilogue_tile_m)
    return get_shuffle_matrix_sf_a_row_indices(matrix, epilogue_tile_m, num_elts_per_sf)


@provides(f"{_CORE}._maybe_get_cached_w3_w1_permute_indices")
def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w3_w1_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> Tensor:
    """Return the row order of an expert's first projection: interleaved if gated, then shuffled."""
    key = ("w3_w1", dst_w3_w1_weight.shape, epilogue_tile_m, num_elts_per_sf, is_gated_act_gemm)
    if key not in _cache_permute_indices:
        rows = _shuffled_rows(dst_w3_w1_weight, epilogue_tile_m, num_elts_per_sf)
        if is_gated_act_gemm:
            rows = get_reorder_rows_for_gated_act_gemm_row_indices(dst_w3_w1_weight)[rows]
        _cache_permute_indices[key] = rows.to(dst_w3_w1_weight.device)
    return _cache_permute_indices[key]


@provides(f"{_CORE}.get_w2_permute_indices_with_cache")
def get_w2_permute_indices_with_cache(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w2_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool | None = None,
) -> Tensor:
    """Return the row order of an expert's second projection, which is only shuffled."""
    key = ("w2", dst_w2_weight.shape, epilogue_tile_m, num_elts_per_sf, is_gated_act_gemm)
    if key not in _cache_permute_indices:
        rows = _shuffled_rows(dst_w2_weight, epilogue_tile_m, num_elts_per_sf)
        _cache_permute_indices[key] = rows.to(dst_w2_weight.device)
    return _cache_permute_indices[key]
