"""Kernels for the sparse-attention indexer: its key cache, and its top-k selection of keys.

The indexer is the small attention module that chooses which keys each query attends to. A block of
its cache holds the values of all its tokens first, followed by their scales.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..errors import NoStandInError
from .attention import paged_rows
from .cache import store, to_fp8
from .fp8 import to_packed_ue8m0
from .registry import binding, kernel

_FP8 = torch.float8_e4m3fn


def values_and_scales(
    cache: Tensor, size: int, value_bytes: int, scale_bytes: int
) -> tuple[Tensor, Tensor]:
    """Split a quantized cache into views of its values and scales, each [blocks, size, bytes].

    A block holds `size` tokens: first `value_bytes` for each token, then `scale_bytes` for each.
    """
    blocks = cache.view(torch.uint8).flatten(1)
    values, scales = blocks[:, : size * value_bytes], blocks[:, size * value_bytes :]
    return values.unflatten(1, (size, -1)), scales[:, : size * scale_bytes].unflatten(1, (size, -1))


def indexer_parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Split the indexer's key cache into byte views: fp8 keys, and four bytes of scales per key.

    The four bytes are one float32, or on a B200 one UE8M0 scale for each quarter of the key.
    """
    return values_and_scales(cache, cache.shape[1], cache.shape[-1] - 4, 4)


@kernel("_C_cache_ops::indexer_k_quant_and_cache")
def _store_indexer_keys(keys: Tensor, cache: Tensor, slots: Tensor, group: int, form: str) -> None:
    scales = keys.float().abs().amax(1, keepdim=True).clamp_min(1e-4) / torch.finfo(_FP8).max
    scales = scales.log2().ceil().exp2() if form in ("ue8m0", "mxfp8") else scales
    stored_scales = to_packed_ue8m0(scales.expand(-1, 4)) if form == "mxfp8" else scales
    parts = to_fp8(keys / scales, _FP8), stored_scales
    for part, rows in zip(indexer_parts(cache), parts, strict=True):
        store(part, rows.view(torch.uint8), slots, "auto", scales)


@kernel("_C_cache_ops::cp_gather_indexer_k_quant_cache")
def _gather_indexer_keys(
    cache: Tensor, keys: Tensor, scales: Tensor, table: Tensor, bounds: Tensor
) -> None:
    for sequence, (begin, end) in enumerate(itertools.pairwise(bounds.tolist())):
        for out, part in zip((keys, scales), indexer_parts(cache), strict=True):
            out.view(torch.uint8)[begin:end] = paged_rows(part, table[sequence], 0, end - begin)


def _write_top_k(logits: Tensor, starts: list[int], ends: list[int], out: Tensor) -> None:
    """Write the indices of each row's highest logits between its start and end to `out`.

    The indices are relative to the row's start. A row with too few logits is padded with -1.
    """
    for row, (start, end) in enumerate(zip(starts, ends, strict=False)):
        scores = logits[row, start : max(end, start)]
        best = scores.topk(min(len(scores), out.shape[1])).indices.sort().values
        out[row] = -1
        out[row, : len(best)] = best


@kernel("_C::top_k_per_row_prefill")
def _top_k_per_row_prefill(
    logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    _write_top_k(logits, starts[:rows].tolist(), ends.tolist(), out)


@kernel("_C::top_k_per_row_decode")
def _top_k_per_row_decode(
    logits: Tensor, each: int, lengths: Tensor, out: Tensor, rows: int, *unused: int
) -> None:
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.arange(1 - each, 1)
    _write_top_k(logits, [0] * rows, ends.flatten().tolist(), out)


@kernel("_C::persistent_topk")
@kernel("_C::cooperative_topk")
def _top_k(logits: Tensor, lengths: Tensor, out: Tensor, *unused: Any) -> None:
    _write_top_k(logits, [0] * len(logits), lengths.flatten().tolist(), out)


@binding("deep_select::get_alignment_requirement")
def _deep_select_alignment() -> tuple[int, int]:
    """Return the numbers of bytes that must divide the row strides of the logits and the output."""
    return 1024, 32


@kernel("deep_select::topk")
def _deep_select_top_k(
    logits: Tensor,
    count: int,
    starts: Tensor | None,
    ends: Tensor | None,
    sorted_by_value: bool,
    sorted_by_index: bool,
    values: Tensor | None,
    out: Tensor,
    offsets: Tensor | None,
    padding: int,
    *unused: Any,
) -> None:
    if sorted_by_value or padding != -1 or any(x is not None for x in (starts, values, offsets)):
        raise NoStandInError.naming("DeepSelect's top-k with non-default options")
    limits = [logits.shape[1]] * len(logits) if ends is None else ends.tolist()
    _write_top_k(logits, [0] * len(logits), limits, out[:, :count])
