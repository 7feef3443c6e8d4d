"""Sparse FlashMLA, and the kernels that write the KV cache of DeepSeek V4 and V4.1.

That cache has two formats. In V4's, a block holds the values of all its tokens first, followed by
their scales. In the MXFP8 format, which V4.1 uses on a B200, each token's scales follow its values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .attention import Scoring, attend
from .cache import store, to_fp8
from .fp8 import from_ue8m0
from .indexer import values_and_scales
from .norms import normalised
from .registry import binding, kernel
from .rotary import rotate

_FP8 = torch.float8_e4m3fn
# A DeepSeek V4 key has 448 fp8 elements, scaled in groups of 64, then 64 rotary ones in bfloat16.
_NOPE_SIZE, _ROPE_SIZE, _GROUP = 448, 64, 64
_ROW_BYTES, _SCALE_BYTES = _NOPE_SIZE + 2 * _ROPE_SIZE, 8
# In the MXFP8 format all 512 elements are in fp8, and are scaled in groups of 32.
_MXFP8_GROUP, _MXFP8_BYTES = 32, 528


def _quantized(keys: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the bytes of `keys` in fp8, and a UE8M0 scale for every `group` elements."""
    groups = keys.float().unflatten(1, (-1, group))
    powers = (groups.abs().amax(2).clamp_min(1e-4) / torch.finfo(_FP8).max).log2().ceil()
    values = to_fp8(groups / powers.exp2()[..., None], _FP8).flatten(1)
    return values.view(torch.uint8), (powers + 127).to(torch.uint8)


def _store_keys(keys: Tensor, cache: Tensor, slots: Tensor, size: int, is_mxfp8: bool) -> None:
    """Quantize `keys`, and write them to `cache`, whose blocks hold `size` tokens."""
    if is_mxfp8:
        records = cache.flatten(1)[:, : size * _MXFP8_BYTES].unflatten(1, (size, -1))
        store(records, torch.cat(_quantized(keys, _MXFP8_GROUP), dim=1), slots, "auto", keys)
        return
    plain, rotary = keys.split([_NOPE_SIZE, _ROPE_SIZE], dim=1)
    values, scales = _quantized(plain, _GROUP)
    rows = torch.cat([values, rotary.view(torch.uint8)], dim=1), functional.pad(scales, (0, 1))
    parts = values_and_scales(cache, size, _ROW_BYTES, _SCALE_BYTES)
    for part, own in zip(parts, rows, strict=True):
        store(part, own, slots, "auto", keys)


def _insert(
    out: Tensor,
    q: Tensor,
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    epsilon: float | None,
    size: int,
    is_mxfp8: bool,
) -> None:
    """Write DeepSeek V4's normalized, rotated queries to `out`, and its rotated fp8 key to `cache`.

    `angles` is the cos/sin cache for the rotary embedding, and `size` is the cache's block size.
    `epsilon` is that of the RMS norm, or None if the queries are already normalized.
    """
    queries = q.float() if epsilon is None else normalised(q, None, epsilon)
    key = key[:, None].float()
    rotate(positions, queries, key, q.shape[2], angles, False, _NOPE_SIZE)
    out.zero_()[:, : q.shape[1]] = queries
    _store_keys(key[:, 0].to(q.dtype), cache, slots, size, is_mxfp8)


@binding("_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert")
def _normalise_rotate_and_insert(
    q: Tensor,
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    padded_heads: int,
    epsilon: float,
    size: int,
    norms_queries: bool = True,
    is_mxfp8: bool = False,
    *options: bool,
) -> Tensor:
    # Torch omits trailing arguments that have their default values, so these were set explicitly.
    if options:
        raise NoStandInError.naming("DeepSeek V4's fused cache write with non-default options")
    out = q.new_empty((len(q), padded_heads, q.shape[2]))
    launch_on_host(
        _insert,
        out,
        q,
        key,
        cache,
        slots,
        positions,
        angles,
        epsilon if norms_queries else None,
        size,
        is_mxfp8,
    )
    return out


@kernel("_C::fused_deepseek_v4_kv_rope_insert")
def _rotate_and_insert_keys(
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    size: int,
    fp8_scale: Tensor | None = None,
    is_mxfp8: bool = False,
) -> None:
    if fp8_scale is not None:
        raise NoStandInError.naming("DeepSeek V4's fused cache write with non-default options")
    no_queries = key.new_empty((len(key), 0, key.shape[1]))
    _insert(no_queries, no_queries, key, cache, slots, positions, angles, None, size, is_mxfp8)


def _selected_indices(indices: Tensor, counts: Tensor | None, row: int, key_count: int) -> Tensor:
    """Return the indices of the keys that query `row` attends to in sparse attention.

    They are the first `counts[row]` entries of `indices[row]`, or all if `counts` is None. Indices
    outside `range(key_count)` are dropped.
    """
    own = indices[row].flatten()[: None if counts is None else int(counts[row])]
    return own[(own >= 0) & (own < key_count)].long()


def _selected_keys(cache: Tensor, indices: Tensor, counts: Tensor | None, row: int) -> Tensor:
    """Read the keys that query `row` attends to from a DeepSeek V4 cache, and dequantize them.

    `indices[row]` lists their slots. If `counts` is given, only the first `counts[row]` are used.
    """
    blocks, size = cache.shape[:2]
    slots = _selected_indices(indices, counts, row, blocks * size)
    if cache.shape[-1] == _MXFP8_BYTES:
        records = cache.view(torch.uint8)[slots // size, slots % size].flatten(1)
        values, scales = records.tensor_split([_NOPE_SIZE + _ROPE_SIZE], dim=1)
        return values.view(_FP8).float() * from_ue8m0(scales).repeat_interleave(_MXFP8_GROUP, 1)
    if cache.shape[-1] != _ROW_BYTES + _SCALE_BYTES:
        raise NoStandInError.naming(f"sparse decoding with {cache.shape[-1]} bytes for each key")
    parts = values_and_scales(cache, size, _ROW_BYTES, _SCALE_BYTES)
    values, scales = (part[slots // size, slots % size] for part in parts)
    factors = from_ue8m0(scales[:, :-1]).repeat_interleave(_GROUP, dim=1)
    plain = values[:, :_NOPE_SIZE].view(_FP8).float() * factors
    return torch.cat([plain, values[:, _NOPE_SIZE:].view(torch.bfloat16)], dim=1)


def _attend_to(q: Tensor, keys: Tensor, width: int, scale: float, sinks: Tensor | None) -> Any:
    """Return the attention output and log-sum-exp for the heads of one query token.

    All heads share the same keys. Each value is the first `width` elements of its key.
    """
    keys = keys[:, None]
    out, head_lse = attend(q[None], keys, keys[..., :width], 0, Scoring(scale, False), sinks=sinks)
    return out[0], head_lse[:, 0]


@binding("_flashmla_C::sparse_prefill_fwd")
def _sparse_prefill(
    q: Tensor,
    keys: Tensor,
    indices: Tensor,
    scale: float,
    width: int,
    sinks: Tensor | None,
    counts: Tensor | None,
    out: Tensor | None,
) -> list[Tensor]:
    def sparse_prefill(q: Tensor, keys: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> None:
        indices, counts, sinks = rest
        for row, heads in enumerate(q):
            own = keys[_selected_indices(indices, counts, row, len(keys)), 0]
            out[row], lse[row] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:2], width)) if out is None else out
    # `largest` would hold the maximum logits. It is left unwritten, because vLLM never reads it.
    largest, lse = q.new_empty((2, *q.shape[:2]), dtype=torch.float32)
    launch_on_host(sparse_prefill, q, keys, out, lse, indices, counts, sinks, costly=True)
    return [out, largest, lse]


@binding("_flashmla_C::sparse_decode_fwd")
def sparse_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    counts: Tensor | None,
    sinks: Tensor | None,
    plan: Tensor | None,
    splits: Tensor | None,
    other_cache: Tensor | None,
    other_indices: Tensor | None,
    other_counts: Tensor | None,
    width: int,
    scale: float,
    out: Tensor | None = None,
    *unused: bool,
) -> tuple[Any, ...]:
    """Attend to the selected keys of two caches, as DeepSeek V4 does for a decode step."""
    if q.shape[1] != 1 or cache.shape[-1] not in (_ROW_BYTES + _SCALE_BYTES, _MXFP8_BYTES):
        raise NoStandInError.naming(
            "FlashMLA's sparse decoding, except in the form that DeepSeek V4 uses,"
        )

    def decode(q: Tensor, out: Tensor, lse: Tensor, sinks: Any, *rest: Any) -> None:
        sources = [source for source in (rest[:3], rest[3:]) if source[0] is not None]
        for row, heads in enumerate(q[:, 0]):
            own = torch.cat([_selected_keys(*source, row) for source in sources])  # type: ignore[call-arg]
            out[row, 0], lse[row, :, 0] = _attend_to(heads, own, width, scale, sinks)

    out = q.new_empty((*q.shape[:3], width)) if out is None else out
    lse = q.new_empty((len(q), q.shape[2], 1), dtype=torch.float32)
    sources = (cache, indices, counts, other_cache, other_indices, other_counts)
    launch_on_host(decode, q, out, lse, sinks, *sources, costly=True)
    return out, lse, plan, splits
