"""DeepGEMM's settings, and the layouts in which its matmuls read their scales.

On an H100 a scale is a float32. On a B200 it is a power of two, stored as a UE8M0 byte. Four such
bytes of a row share an int32, and every row of a matrix has its own scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..environment import gpu_model
from ..errors import CudaError, NoStandInError
from ..kernels.fp8 import from_ue8m0, to_packed_ue8m0
from ..replacing import returning
from .registry import library_kernel, provides

_DEFAULT_ALIGNMENT = 128
_EXPONENT_BITS = 0x7F800000


@dataclass
class _Settings:
    alignment: int = _DEFAULT_ALIGNMENT
    """In a grouped matmul, each expert's rows start at a multiple of this number."""


_settings = _Settings()

provides("deep_gemm.set_pdl", "deep_gemm.set_num_sms")(returning(None))
provides("deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout")(
    returning(_DEFAULT_ALIGNMENT)
)


@provides("deep_gemm.get_mk_alignment_for_contiguous_layout")
def get_mk_alignment_for_contiguous_layout() -> int:
    return _settings.alignment


@provides("deep_gemm.set_mk_alignment_for_contiguous_layout")
def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    _settings.alignment = value


def _new_column_major(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Allocate matrices whose columns are contiguous, and start at multiples of 16 bytes."""
    padded = like.new_empty((*like.shape[:-2], columns, rows + -rows % 4), dtype=dtype)
    return padded.mT[..., :rows, :]


@library_kernel("deep_gemm.get_mn_major_tma_aligned_tensor")
def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    return _new_column_major(sf, sf.shape[-2], sf.shape[-1], sf.dtype).copy_(sf)


@library_kernel("deep_gemm.transform_sf_into_required_layout")
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Return the scales `sf` of an [mn, k] matrix in the layout that this GPU's matmuls read."""
    if psum_layout is not None:
        raise NoStandInError.naming("DeepGEMM's scale layout for rows grouped by prefix sums")
    rows_per_scale = recipe[1 if len(recipe) == 3 and not is_sfa else 0]
    if sf.dtype == torch.int32:
        return sf
    if gpu_model() != "b200" or disable_ue8m0_cast:
        return get_mn_major_tma_aligned_tensor(sf) if rows_per_scale == 1 else sf

    def pack(out: Tensor, scales: Tensor) -> None:
        if (scales.view(torch.int32) & ~_EXPONENT_BITS).any():
            raise CudaError("device-side assert: DeepGEMM's UE8M0 scales must be powers of two")
        out.copy_(to_packed_ue8m0(scales).repeat_interleave(rows_per_scale, -2)[..., :mn, :])

    out = _new_column_major(sf, mn, -(-sf.shape[-1] // 4), torch.int32)
    launch_on_host(pack, out, sf)
    return out


@dataclass(frozen=True)
class Scaling:
    """How the scales of one operand of a matmul apply to its values."""

    rows: int
    columns: int
    """`rows` and `columns` are the shape of the tile that shares a scale."""
    drops_mantissa: bool
    """Whether float32 scales are converted to UE8M0 first."""

    def apply(self, values: Tensor, scales: Tensor) -> Tensor:
        """Return the fp8 matrix `values` multiplied by its `scales`, in float32."""
        if scales.dtype == torch.int32:
            scales = from_ue8m0(scales)
        elif self.drops_mantissa:
            scales = (scales.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        factors = scales.repeat_interleave(self.rows, 0).repeat_interleave(self.columns, 1)
        return values.float() * factors[: values.shape[0], : values.shape[1]]


def scalings(
    a: Any, b: Any, recipe: Any, recipe_a: Any, recipe_b: Any, disable_ue8m0_cast: bool
) -> tuple[Scaling, Scaling]:
    """Return the scalings of a matmul's operands `a` and `b`, which are (values, scales) pairs.

    The other arguments are DeepGEMM's. Raise RuntimeError if the scales have the wrong shape.
    """
    if recipe_a is None:
        rows_a, rows_b, columns = recipe or (1, 1 if b[1].dtype == torch.int32 else 128, 128)
        recipe_a, recipe_b = (rows_a, columns), (rows_b, columns)
    for (values, scales), (rows, columns) in ((a, recipe_a), (b, recipe_b)):
        if values.dtype != torch.float8_e4m3fn:
            raise NoStandInError.naming("DeepGEMM's matmul with an FP4 operand")
        columns *= 4 if scales.dtype == torch.int32 else 1
        expected = (-(-values.shape[-2] // rows), -(-values.shape[-1] // columns))
        if scales.shape[-2:] != expected:
            raise RuntimeError(f"DeepGEMM expects scales of shape {expected}, not {scales.shape}")
    drops_mantissa = gpu_model() == "b200" and not disable_ue8m0_cast
    return (
        Scaling(recipe_a[0], recipe_a[1], drops_mantissa),
        Scaling(recipe_b[0], recipe_b[1], drops_mantissa),
    )
