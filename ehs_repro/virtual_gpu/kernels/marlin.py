"""CPU implementations of the Marlin matmuls, for weights of 4 or 8 bits.

The weights are dequantized and multiplied in float32. Only Marlin reads repacked weights, so the
repacking here leaves them in their original order. vLLM's Python code permutes the scales and
biases for Marlin, and this module undoes that permutation.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from .fp4 import E2M1_VALUES
from .registry import binding

_FP8, _FP4 = (4, 3), (2, 1)  # Each pair is (exponent bits, mantissa bits).


def _unpermuted(shuffled: Tensor, is_grouped: bool) -> Tensor:
    """Undo the permutation that vLLM applies to Marlin's scales or biases.

    vLLM uses two permutations. Set `is_grouped` for group-wise scales, and clear it for per-channel
    scales and for biases.
    """
    if is_grouped:  # Every 64 values form a transposed 8x8 matrix.
        return shuffled.reshape(-1, 8, 8).mT.reshape(shuffled.shape)
    return shuffled.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(shuffled.shape)


def _nvfp4_scales(stored: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return NVFP4's block scales times its global scale, from the form that vLLM gives Marlin.

    A stored byte holds the exponent and the top of the mantissa of a float16 that is 2 ** 7 times
    the scale. The global scale also compensates for the exponent bias of the activations' `dtype`.
    """
    halves = (stored.view(torch.uint8).to(torch.int16) << 7).view(torch.float16)
    bias = 126 if dtype == torch.bfloat16 else 14
    return halves.float() * float(global_scale.double() * 2.0**-bias)


def _dequantized(packed: Tensor, scales: Tensor, type_id: int) -> Tensor:
    """Unpack and scale Marlin's quantized weights, and return them in float32 as [inputs, outputs].

    `type_id` is the id of a vLLM `ScalarType`, which packs the format's bit widths and bias.
    """
    form, offset = (type_id & 0xFF, type_id >> 8 & 0xFF), type_id >> 17 & 0xFFFFFFFF
    bits = sum(form) + (type_id >> 16 & 1)
    words = packed.reshape(-1, 1, scales.shape[1])
    codes = (words >> torch.arange(0, 32, bits)[:, None] & (1 << bits) - 1).flatten(0, 1)
    # For fp8, vLLM multiplies the scales to compensate for the narrower exponent. Undo that.
    if form == _FP8:
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        wide = scales.float() * 2.0 ** (8 - (128 if scales.dtype == torch.bfloat16 else 16))
    elif form == _FP4:
        values = E2M1_VALUES[codes]
        wide = scales.float().view(-1, 2, 2).mT.reshape(scales.shape)
    else:
        values, wide = (codes - offset).float(), scales.float()
    wide = _unpermuted(wide, is_grouped=len(scales) > 1)
    return values * wide.repeat_interleave(len(values) // len(scales), 0)


def _product(
    a: Tensor,
    type_id: int,
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    if global_scale is not None:
        scales = _nvfp4_scales(scales, global_scale, a.dtype)
    product = a.float() @ _dequantized(packed, scales, type_id)
    return product if bias is None else product + _unpermuted(bias, is_grouped=False)


def _unless_empty(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is not None and tensor.numel() else None


def _reject_zero_points(zeros: Tensor | None) -> None:
    if _unless_empty(zeros) is not None:
        raise NoStandInError.naming("Marlin with zero points")


@binding("_C::gptq_marlin_repack")
def _repack(packed: Tensor, *sizes: Any) -> Tensor:
    # Older vLLM releases pass an activation-order tensor as the second argument.
    if isinstance(sizes[0], Tensor):
        raise NoStandInError.naming("gptq_marlin_repack with an activation-order argument")
    return packed.reshape(sizes[0] // 16, -1).clone()


@binding("_C::marlin_gemm")
def _gemm(
    a: Tensor,
    out: Tensor | None,
    packed: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    workspace: Tensor,
    type_id: int,
    *unused: Any,
) -> Tensor:
    def marlin_gemm(out: Tensor, *operands: Any) -> None:
        out.copy_(_product(*operands))

    _reject_zero_points(zeros)
    weights = (packed, scales, _unless_empty(global_scale), bias)
    out = a.new_empty((len(a), scales.shape[1])) if out is None else out
    launch_on_host(marlin_gemm, out, a, type_id, *weights, costly=True)
    return out


def rows_by_expert(
    choices: Tensor, owners: Tensor, total: Tensor, block: int, count: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield each expert's id with the flat indices of the (token, expert) pairs routed to it.

    `choices`, `owners` and `total` are the outputs of `moe_align_block_size`: the sorted pair
    indices, the expert of each block of `block` pairs, and the padded length. `count` is the number
    of pairs, so an index of `count` or more is padding.
    """
    owner_of = owners.repeat_interleave(block)[: int(total)]
    choices = choices[: int(total)].long()
    for expert in owner_of[owner_of >= 0].unique().tolist():
        yield expert, choices[(owner_of == expert) & (choices < count)]


@binding("_moe_C::moe_wna16_marlin_gemm")
def _gemm_of_experts(
    a: Tensor,
    out: Tensor | None,
    packed: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    workspace: Tensor,
    choices: Tensor,
    owners: Tensor,
    total: Tensor,
    shares: Tensor,
    block: int,
    top_k: int,
    is_weighted: bool,
    type_id: int,
    tokens: int,
    *unused: Any,
) -> Tensor:
    def marlin_gemm_of_experts(out: Tensor, a: Tensor, *operands: Any) -> None:
        *weights, choices, owners, total, shares = operands
        for expert, rows in rows_by_expert(choices, owners, total, block, tokens * top_k):
            own: list[Any] = [None if each is None else each[expert] for each in weights]
            product = _product(a[rows // top_k], type_id, *own)
            out[rows] = (product * shares.flatten()[rows, None] if is_weighted else product).to(
                out.dtype
            )

    _reject_zero_points(zeros)
    weights = (packed, scales, _unless_empty(global_scale), bias)
    out = a.new_empty((tokens * top_k, scales.shape[2])) if out is None else out
    routing = (choices, owners, total, shares)
    launch_on_host(marlin_gemm_of_experts, out, a, *weights, *routing, costly=True)
    return out
