"""Kernels for the MLA cache, which holds a latent vector and a rotary key for each token."""

import itertools

import torch
from torch import Tensor

from ..errors import NoStandInError
from .attention import paged_rows
from .cache import FP8_TYPES, store
from .registry import kernel


@kernel("_C_cache_ops::concat_and_cache_mla")
def _concat_and_cache_mla(
    latents: Tensor,
    rotary: Tensor,
    cache: Tensor,
    slots: Tensor,
    cache_dtype: str = "auto",
    scale: Tensor | None = None,
    is_unscaled: bool = False,
) -> None:
    scale = torch.ones(()) if is_unscaled or scale is None else scale
    store(cache, torch.cat([latents, rotary.flatten(1)], dim=1), slots, cache_dtype, scale)


def _gather(cache: Tensor, table: Tensor, bounds: Tensor, starts: Tensor | None) -> Tensor:
    """Return the rows of every sequence from a paged cache, concatenated.

    `table` is the block table. `bounds` holds the cumulative row counts, and `starts` each
    sequence's first position.
    """
    parts = []
    for sequence, (begin, end) in enumerate(itertools.pairwise(bounds.tolist())):
        start = 0 if starts is None else int(starts[sequence])
        parts.append(paged_rows(cache, table[sequence], start, start + end - begin))
    return torch.cat(parts)


@kernel("_C_cache_ops::cp_gather_cache")
def _cp_gather_cache(
    cache: Tensor, out: Tensor, table: Tensor, bounds: Tensor, count: int, starts: Tensor | None
) -> None:
    rows = _gather(cache, table, bounds[: count + 1], starts)
    out[: len(rows)] = rows.view(out.dtype)


@kernel("_C_cache_ops::gather_and_maybe_dequant_cache")
def _gather_and_maybe_dequant_cache(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    bounds: Tensor,
    owners: Tensor,
    count: int,
    cache_dtype: str,
    scale: Tensor,
    starts: Tensor | None,
) -> None:
    rows = _gather(cache, table, bounds, starts)[:count]
    if cache_dtype in FP8_TYPES:
        rows = rows.view(FP8_TYPES[cache_dtype]).float() * scale
    out[: len(rows)] = rows


@kernel("_C_cache_ops::concat_mla_q")
def _concat_mla_q(plain: Tensor, rotary: Tensor, out: Tensor) -> None:
    """Join the two parts of each query. The heads that sparse FlashMLA pads are not written."""
    out[: len(plain), : plain.shape[1]] = torch.cat([plain, rotary], dim=-1)


@kernel("_C::fused_kimi_k3_mla_kv_concat")
def _keys_for_each_head(plain: Tensor, rotary: Tensor, out: Tensor) -> None:
    """Write MLA's full keys to `out`, by joining two parts for each head.

    `plain` is each head's own part, without rotary embedding. `rotary`, which follows it, is the
    same for all heads.
    """
    shared = rotary.view(len(rotary), 1, -1).expand(-1, plain.shape[1], -1)
    _concat_mla_q(plain, shared, out)


def _require_no_rotation(positions: Tensor | None) -> None:
    if positions is not None:
        raise NoStandInError.naming("Kimi's fused cache write with rotary embedding")


@kernel("_C::fused_kimi_k3_mla_key_concat_kv_cache_insert")
def _kimi_prefill(
    queries: Tensor,
    plain: Tensor,
    rotary: Tensor,
    latents: Tensor,
    out: Tensor,
    cache: Tensor,
    slots: Tensor,
    block_size: int,
    positions: Tensor | None = None,
    angles: Tensor | None = None,
) -> None:
    _require_no_rotation(positions)
    _keys_for_each_head(plain, rotary, out)
    _concat_and_cache_mla(latents, rotary, cache, slots)


@kernel("_C::fused_kimi_k3_mla_decode_q_concat_kv_cache_insert")
def _kimi_decode(
    plain_queries: Tensor,
    rotary_queries: Tensor,
    latents: Tensor,
    rotary: Tensor,
    out: Tensor,
    cache: Tensor,
    slots: Tensor,
    block_size: int,
    positions: Tensor | None = None,
    angles: Tensor | None = None,
) -> None:
    _require_no_rotation(positions)
    _concat_mla_q(plain_queries, rotary_queries, out)
    _concat_and_cache_mla(latents, rotary, cache, slots)
