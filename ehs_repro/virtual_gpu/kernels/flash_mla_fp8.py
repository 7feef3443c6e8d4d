"""FlashMLA's dense decoding over an fp8 KV cache, which vLLM selects on an H100."""

from typing import Any

import torch
from torch import Tensor

from ..cuda import device
from ..cuda.launches import launch_on_host
from .attention import Scoring, attend, paged_rows
from .registry import binding

_ROWS_PER_TILE, _SCHEDULE_FIELDS = 64, 8


@binding("_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8")
def _schedule(lengths: Tensor, rows_per_key_head: int, key_heads: int) -> list[Tensor]:
    """Return zeros in the shapes of the work schedule, which the CPU kernel does not need."""
    tiles = -(-rows_per_key_head // _ROWS_PER_TILE)
    parts = max(device.PROPERTIES.multi_processor_count // key_heads // tiles, 1)
    return [lengths.new_zeros((parts, _SCHEDULE_FIELDS)), lengths.new_zeros(len(lengths) + 1)]


@binding("_flashmla_extension_C::fwd_kvcache_mla_fp8")
def _decode(
    q: Tensor,
    cache: Tensor,
    width: int,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    causal: bool,
    schedule: Tensor,
    splits: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
) -> list[Tensor]:
    """Return the bfloat16 output and the log-sum-exp for `q`, [sequences, queries, heads, size].

    A token's value is the first `width` elements of its key.
    """

    def flash_mla_fp8(out: Tensor, lse: Tensor, q: Tensor, cache: Tensor, *rest: Any) -> None:
        lengths, table, *scales = rest
        q_factor, k_factor = (1 if each is None else float(each) for each in scales)
        for row, length in enumerate(lengths.tolist()):
            stored = paged_rows(cache.view(torch.uint8), table[row], 0, length)
            keys = stored.view(q.dtype).float() * k_factor
            operands = (q[row].float() * q_factor, keys, keys[..., :width])
            out[row], lse[row] = attend(*operands, length - q.shape[1], Scoring(scale, causal))

    out = q.new_empty((*q.shape[:3], width), dtype=torch.bfloat16)
    lse = q.new_empty((len(q), q.shape[2], q.shape[1]), dtype=torch.float32)
    launch_on_host(flash_mla_fp8, out, lse, q, cache, lengths, table, q_scale, k_scale, costly=True)
    return [out, lse]
