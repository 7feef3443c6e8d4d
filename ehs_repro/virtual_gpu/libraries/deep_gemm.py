"""DeepGEMM's matmuls, computed in float32.

Each fp8 operand is a (values, scales) pair. A function multiplies `a` by the transpose of `b`, and
writes the product to `d`.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import IllegalAddressError, NoStandInError
from ..kernels.deep_gemm import FUNCTIONS
from .deep_gemm_layouts import Scaling, get_mk_alignment_for_contiguous_layout, scalings
from .registry import library_kernel, provides, reject_arguments

for _name, _function in FUNCTIONS.items():
    (provides if _name.startswith("get_") else library_kernel)(f"deep_gemm.{_name}")(_function)


def _product(scaling: tuple[Scaling, Scaling], *operands: Tensor) -> Tensor:
    """Return `a @ b.T`. The operands are `a`, its scales, `b` and its scales."""
    return scaling[0].apply(*operands[:2]) @ scaling[1].apply(*operands[2:]).T


@library_kernel("deep_gemm.fp8_gemm_nt", "deep_gemm.fp8_fp4_gemm_nt")
def fp8_gemm_nt(
    a: Any,
    b: Any,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: Any = None,
    epilogue: Any = None,
) -> None:
    reject_arguments("deep_gemm.fp8_gemm_nt", c=c, alpha=alpha, epilogue=epilogue)
    scaling = scalings(a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)

    def gemm(out: Tensor, *operands: Tensor) -> None:
        out.copy_(_product(scaling, *operands))

    launch_on_host(gemm, d, *a, *b, costly=True)


def _expert_rows(layout: Tensor, is_psum: bool, tile: int) -> Iterator[tuple[int, slice]]:
    """Yield the experts of a grouped matmul, each with a range of whole tiles of rows.

    If `is_psum`, `layout` holds the end of each expert's rows, and the next expert starts at the
    next tile. Otherwise it holds each row's expert, and a tile's first row decides for the tile.
    """
    if not is_psum:
        for number, expert in enumerate(layout[::tile].tolist()):
            yield expert, slice(number * tile, (number + 1) * tile)
        return
    start = 0
    for expert, end in enumerate(layout.tolist()):
        if end > start:
            yield expert, slice(start, start := end + -end % tile)


@library_kernel(
    "deep_gemm.m_grouped_fp8_gemm_nt_contiguous", "deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous"
)
def m_grouped_fp8_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: Any = None,
) -> None:
    """Multiply each row of `a` by the weights of its expert, which `grouped_layout` gives.

    As on a GPU, whole tiles are written, so padding rows are overwritten with meaningless values.
    """
    reject_arguments("deep_gemm.m_grouped_fp8_gemm_nt_contiguous", epilogue=epilogue)
    scaling = scalings(a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)
    tile = get_mk_alignment_for_contiguous_layout()

    def grouped_gemm(out: Tensor, layout: Tensor, *operands: Tensor) -> None:
        x, x_scales, weights, scales = operands
        for expert, rows in _expert_rows(layout, use_psum_layout, tile):
            if expert >= len(weights):
                raise IllegalAddressError(f"DeepGEMM reads expert {expert} of {len(weights)}")
            if expert < 0:
                out[rows] = 0
            else:
                out[rows] = _product(
                    scaling, x[rows], x_scales[rows], weights[expert], scales[expert]
                )

    launch_on_host(grouped_gemm, d, grouped_layout, *a, *b, costly=True)


@library_kernel("deep_gemm.m_grouped_fp8_gemm_nt_masked", "deep_gemm.fp8_m_grouped_gemm_nt_masked")
def m_grouped_fp8_gemm_nt_masked(
    a: Any,
    b: Any,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: Any = None,
) -> None:
    """Multiply the first `masked_m[e]` rows of `a[e]` by `b[e]`, rounded up to whole tiles."""
    reject_arguments("deep_gemm.m_grouped_fp8_gemm_nt_masked", epilogue=epilogue)
    scaling = scalings(a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)
    tile = get_mk_alignment_for_contiguous_layout()

    def masked_gemm(out: Tensor, counts: Tensor, *operands: Tensor) -> None:
        for expert, count in enumerate(counts.tolist()):
            rows = slice(count + -count % tile)
            out[expert, rows] = _product(scaling, *(each[expert] for each in operands))[rows]

    launch_on_host(masked_gemm, d, masked_m, *a, *b, costly=True)


@library_kernel("deep_gemm.fp8_einsum")
def fp8_einsum(
    expr: str,
    a: Any,
    b: Any,
    d: Any,
    c: Tensor | None = None,
    recipe: Any = (1, 128, 128),
    epilogue: Any = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """Compute one matmul for each group of heads, as DeepSeek V4's output projection does."""
    reject_arguments("deep_gemm.fp8_einsum", c=c, epilogue=epilogue)
    if expr != "bhr,hdr->bhd" or not isinstance(d, Tensor):
        raise NoStandInError.naming("deep_gemm.fp8_einsum, except as bhr,hdr->bhd in bfloat16,")
    a = [part.transpose(0, 1) for part in a]
    scaling = scalings(a, b, recipe, None, None, False)

    def einsum(out: Tensor, *operands: Tensor) -> None:
        for group in range(out.shape[1]):
            out[:, group] = _product(scaling, *(each[group] for each in operands))

    launch_on_host(einsum, d, *a, *b, costly=True)
