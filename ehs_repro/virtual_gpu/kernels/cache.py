"""Kernels that write to the KV cache.

The slot mapping decides how many rows are written, even if the key tensor has more. A row with a
negative slot is padding, and is skipped.
"""

import torch
from torch import Tensor

from ..errors import IllegalAddressError, NoStandInError
from .registry import kernel

FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to fp8, saturating as a GPU does. A plain torch cast would overflow to NaN."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def store(cache: Tensor, rows: Tensor, slots: Tensor, cache_dtype: str, scale: Tensor) -> None:
    """Write each row to its slot of `cache`, which is viewed as [blocks, block size, ...].

    A row with a negative slot is padding, and is skipped. A slot beyond the cache raises
    IllegalAddressError. For an fp8 cache the rows are first divided by `scale`. Otherwise `scale`
    is unused.
    """
    numbers = slots.tolist()
    count = sum(number >= 0 for number in numbers)
    # If all padding rows are at the end, a slice is enough to drop them.
    if min(numbers[:count], default=0) >= 0:
        rows, slots = rows[:count], slots[:count]
    else:
        real = (slots >= 0).nonzero().view(-1)
        rows, slots = rows.index_select(0, real), slots.index_select(0, real)
    if cache_dtype in FP8_TYPES:
        by_head = scale.view(-1, *[1] * (rows.dim() - 2))
        rows = to_fp8(rows.float() / by_head, FP8_TYPES[cache_dtype]).view(torch.uint8)
        cache = cache.view(torch.uint8)
    elif cache_dtype not in ("auto", "float16", "bfloat16"):
        raise NoStandInError.naming(f"a write to a KV cache of type {cache_dtype}")
    blocks, size = cache.shape[:2]
    if (last := max(numbers, default=-1)) >= blocks * size:
        raise IllegalAddressError(
            f"a write to slot {last} is outside the KV cache, which has {blocks * size} slots"
        )
    places = slots.div(size, rounding_mode="trunc"), slots.fmod(size)
    cache.index_put_(places, rows.reshape(rows.shape[0], *cache.shape[2:]).to(cache.dtype))


@kernel("_C_cache_ops::reshape_and_cache_flash")
def _reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_dtype: str,
    key_scale: Tensor,
    value_scale: Tensor,
) -> None:
    store(key_cache, key, slots, cache_dtype, key_scale)
    store(value_cache, value, slots, cache_dtype, value_scale)


@kernel("_C_cache_ops::reshape_and_cache")
def _reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_dtype: str,
    key_scale: Tensor,
    value_scale: Tensor,
    interleaved_values: bool = False,
) -> None:
    """Write keys and values to a cache in the PagedAttention layout.

    The key cache is [blocks, heads, head size / x, block size, x], and the value cache is
    [blocks, heads, head size, block size].
    """
    if interleaved_values:
        raise NoStandInError.naming("reshape_and_cache with interleaved values")
    store(key_cache.movedim(3, 1), key, slots, cache_dtype, key_scale)
    store(value_cache.movedim(3, 1), value, slots, cache_dtype, value_scale)


@kernel("_C::static_scaled_fp8_quant")
def _static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group: object = None) -> None:
    """Quantize the matrix `x` to fp8 with precomputed scales, by writing `x / scale` to `out`.

    `scale` is a single value, or has one value for each equal-sized tile of `x`. `group` is the
    tile's shape, and is needed only for a 1-D `scale`: its values run along the columns if
    `group[0]` is -1, and otherwise along the rows. vLLM applies this kernel to the queries when the
    KV cache is in fp8.
    """
    if scale.dim() == 1 and scale.numel() > 1:
        assert isinstance(group, (list, tuple)), "a 1-D scale tensor requires a group shape"
        scale = scale[None] if group[0] == -1 else scale[:, None]
    if scale.numel() > 1:
        for dim in (0, 1):
            scale = scale.repeat_interleave(x.shape[dim] // scale.shape[dim], dim)
    out.copy_(to_fp8(x.float() / scale, out.dtype))
