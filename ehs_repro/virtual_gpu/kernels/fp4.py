"""The 4-bit float formats NVFP4 and MXFP4, and vLLM's kernels that quantize activations to NVFP4.

A value is an E2M1 code, and a byte holds two codes with the first in its low bits. In NVFP4, every
16 values share an E4M3 block scale, and a tensor has one float32 global scale. In MXFP4, every 32
values share a power of two, stored as an E8M0 exponent. The helper functions take CPU tensors.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from .fp8 import from_ue8m0
from .registry import binding, kernel

NVFP4_BLOCK, MXFP4_BLOCK = 16, 32
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
"""The value of each of the 16 codes."""
_VALUES_OF_BYTE = torch.stack([E2M1_VALUES.repeat(16), E2M1_VALUES.repeat_interleave(16)], -1)
_E2M1_MAX, _E4M3_MAX = 6.0, 448.0


def e2m1_codes(values: Tensor) -> Tensor:
    """Return the uint8 code nearest to each value. Ties go to the even code, and NaN becomes 6."""
    size = values.float().abs().nan_to_num(_E2M1_MAX).clamp(max=_E2M1_MAX)
    # The spacing of the values is 0.5 below 2, then 1 below 4, and then 2.
    above_two = torch.where(size < 4, size + 2, size / 2 + 4)
    codes = torch.where(size < 2, size * 2, above_two).round().to(torch.uint8)
    return codes | (values.signbit() & ~values.isnan()).to(torch.uint8) << 3


def pack(values: Tensor) -> Tensor:
    """Round `values`, [..., n], to E2M1, and return them as uint8 [..., n / 2]."""
    codes = e2m1_codes(values)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    """Return the float32 values, [..., 2 * n], of the packed bytes [..., n]."""
    return functional.embedding(packed.view(torch.uint8).int(), _VALUES_OF_BYTE).flatten(-2)


def e4m3_scales(scales: Tensor) -> Tensor:
    """Return NVFP4's block scales in float32, whichever dtype their bytes are viewed as."""
    return scales.view(torch.float8_e4m3fn).float()


def scale_blocks(values: Tensor, scales: Tensor) -> Tensor:
    """Split the last dimension of `values` into one block per scale, and multiply each by it."""
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def dequantize_nvfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Return float32 values from packed codes and unswizzled scales, without the global scale."""
    return scale_blocks(unpack(packed), e4m3_scales(scales))


def dequantize_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Return float32 values from packed codes and unswizzled scales."""
    return scale_blocks(unpack(packed), from_ue8m0(scales.view(torch.uint8)))


def quantize_nvfp4(values: Tensor, global_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the packed codes and the unswizzled block scales of `values`, both as uint8.

    `dequantize_nvfp4` of the result approximates `values * global_scale`. A tensor of global scales
    must broadcast against the block scales, [..., n / 16].
    """
    blocks = values.float().unflatten(-1, (-1, NVFP4_BLOCK))
    wanted = blocks.abs().amax(-1) / _E2M1_MAX * global_scale
    scales = wanted.clamp(max=_E4M3_MAX).to(torch.float8_e4m3fn)
    factors = torch.where(scales.float() == 0, 0, global_scale / scales.float())
    return pack((blocks * factors[..., None]).flatten(-2)), scales.view(torch.uint8)


def quantize_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed codes and unswizzled scales as uint8. As in FlashInfer, scales round up."""
    blocks = values.float().unflatten(-1, (-1, MXFP4_BLOCK))
    exponents = (blocks.abs().amax(-1) / _E2M1_MAX).log2().ceil().clamp(-127, 127)
    packed = pack((blocks * (-exponents).exp2()[..., None]).flatten(-2))
    return packed, (exponents + 127).to(torch.uint8)


def swizzled_shape(rows: int, columns: int, tile_rows: int = 128) -> tuple[int, int]:
    """Return the shape of a matrix of block scales after padding to whole tiles."""
    return rows + -rows % tile_rows, columns + -columns % 4


def swizzle(scales: Tensor, tile_rows: int = 128) -> Tensor:
    """Return block scales, [..., rows, columns], in the layout that the tensor cores read.

    The matrix is padded with zeros, and stored as tiles of `tile_rows` (128 or 8) rows and 4
    columns. A tile of 128 rows stores them in the order 0, 32, 64, 96, 1, 33 and so on. The result
    has the padded shape. Pass 8-bit floats as uint8.
    """
    rows, columns = swizzled_shape(scales.shape[-2], scales.shape[-1], tile_rows)
    padded = functional.pad(scales, (0, columns - scales.shape[-1], 0, rows - scales.shape[-2]))
    run = min(tile_rows, 32)
    tiles = padded.reshape(-1, tile_rows // run, run, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape)


def unswizzle(swizzled: Tensor, rows: int, columns: int, tile_rows: int = 128) -> Tensor:
    """Return the [rows, columns] block scales of one matrix, as uint8, from the swizzled layout.

    Like a kernel, this reads the bytes from the start of `swizzled` and ignores its shape.
    """
    padded_rows, padded_columns = swizzled_shape(rows, columns, tile_rows)
    stored = swizzled.flatten().view(torch.uint8)[: padded_rows * padded_columns]
    run = min(tile_rows, 32)
    tiles = stored.view(-1, padded_columns // 4, run, tile_rows // run, 4)
    return tiles.transpose(1, 3).reshape(padded_rows, padded_columns)[:rows, :columns]


def dequantize_swizzled(packed: Tensor, scales: Tensor, block: int, tile_rows: int = 128) -> Tensor:
    """Return the values of an NVFP4 or MXFP4 matrix, by its `block` size, from swizzled scales."""
    packed = packed.view(torch.uint8)
    scales = unswizzle(scales, len(packed), packed.shape[1] * 2 // block, tile_rows)
    return (dequantize_nvfp4 if block == NVFP4_BLOCK else dequantize_mxfp4)(packed, scales)


def store_nvfp4(
    out: Tensor, out_scales: Tensor, values: Tensor, global_scale: Tensor, is_swizzled: bool = True
) -> None:
    """Quantize the matrix `values`, and write its codes to `out` and its scales to `out_scales`.

    If `out` is wider than the values, the extra columns become zero. So do the scales that pad the
    swizzled layout. Only the first element of `global_scale` is read.
    """
    widened = functional.pad(values, (0, out.shape[-1] * 2 - values.shape[-1]))
    packed, scales = quantize_nvfp4(widened, global_scale.flatten()[0])
    out.view(torch.uint8).view(-1, packed.shape[-1])[: len(packed)] = packed
    stored = (swizzle(scales) if is_swizzled else scales).flatten()
    out_scales.view(-1).view(torch.uint8)[: len(stored)] = stored


@kernel("_C::scaled_fp4_quant.out")
def _quantize_into(
    x: Tensor, global_scale: Tensor, is_swizzled: bool, *, output: Tensor, output_scale: Tensor
) -> None:
    store_nvfp4(output, output_scale, x, global_scale, is_swizzled)


@binding("_C::scaled_fp4_quant")
def _quantize(x: Tensor, global_scale: Tensor, is_swizzled: bool) -> tuple[Tensor, Tensor]:
    x = x.view(-1, x.shape[-1])
    shape = (len(x), x.shape[1] // NVFP4_BLOCK)
    out = x.new_empty((len(x), x.shape[1] // 2), dtype=torch.uint8)
    scales = x.new_empty(swizzled_shape(*shape) if is_swizzled else shape, dtype=torch.uint8)
    launch_on_host(store_nvfp4, out, scales, x, global_scale, is_swizzled)
    return out, scales.view(torch.int32) if is_swizzled else scales


@kernel("_C::silu_and_mul_nvfp4_quant")
def _silu_and_quantize(out: Tensor, out_scales: Tensor, x: Tensor, global_scale: Tensor) -> None:
    gate, up = x.float().chunk(2, -1)
    store_nvfp4(out, out_scales, (functional.silu(gate) * up).to(x.dtype), global_scale)
