"""The TRTLLM-GEN batched matmul that Inkling2's experts use on a B200.

The activations are sorted by expert, and each expert's rows are padded to whole tiles.
"""

from torch import Tensor

from ..cuda.launches import launch_on_host
from . import fp4


def _dequantized(codes: Tensor, scales: Tensor, nvfp4: bool, tile_rows: int) -> Tensor:
    """Return the float32 values of an NVFP4 or MXFP8 matrix whose block scales are swizzled."""
    blocks = 2 * codes.shape[1] // fp4.NVFP4_BLOCK if nvfp4 else codes.shape[1] // fp4.MXFP4_BLOCK
    scales = fp4.unswizzle(scales, len(codes), blocks, tile_rows)
    if nvfp4:
        return fp4.dequantize_nvfp4(codes, scales)
    return fp4.scale_blocks(codes.float(), fp4.e8m0_scales(scales))


def _multiply_tiles(
    nvfp4: bool,
    tile: int,
    kernel: int,
    weight: Tensor,
    weight_scale: Tensor,
    act: Tensor,
    act_scale: Tensor,
    row_scale: Tensor | None,
    expert_scale: Tensor,
    out: Tensor,
    experts: Tensor,
    row_limits: Tensor,
    tile_count: Tensor,
    *sizes: object,
) -> None:
    """Multiply each tile's rows, up to its limit, by its expert's weights."""
    count = int(tile_count)
    rows = _dequantized(act[: count * tile], act_scale, nvfp4, 128 if tile >= 128 else 8)
    for index, expert in enumerate(experts[:count].tolist()):
        used = slice(index * tile, min((index + 1) * tile, int(row_limits[index])))
        shuffled = _dequantized(weight[expert], weight_scale[expert], nvfp4, 128)
        matrix = shuffled.unflatten(0, (-1, 4, 8)).transpose(1, 2).flatten(0, 2)
        product = rows[used] @ matrix.T * expert_scale[expert]
        out[used] = product if row_scale is None else product * row_scale[used, None]


def bmm_run(*arguments: object) -> None:
    launch_on_host(_multiply_tiles, *arguments, costly=True)
