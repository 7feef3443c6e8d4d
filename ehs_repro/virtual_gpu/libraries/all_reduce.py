"""FlashInfer's all-reduce, which can also add a residual, normalize and quantize in one kernel.

vLLM often passes the same tensor as an input and as an output, so a hidden state that a model has
kept without copying it can be overwritten here.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ..cuda.collectives import all_reduced
from ..cuda.launches import launch_on_host
from ..errors import CudaError, NoStandInError
from ..kernels import fp4
from ..kernels.cache import to_fp8
from ..kernels.norms import normalised
from ..stubs import Stub
from .registry import library_kernel, provides


@provides("flashinfer.comm.AllReduceFusionPattern")
class Pattern:
    """The steps that follow the all-reduce. A name with `Out` also writes the unquantized norm."""

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5


@provides("flashinfer.comm.QuantizationSFLayout")
class ScaleLayout(IntEnum):
    SWIZZLED_128x4 = 0


@provides("flashinfer.comm.mnnvl.TorchDistBackend")
@dataclass
class TorchDistBackend:
    group: Any = None


class Workspace(Stub):
    """Replaces the memory that the ranks share. It holds only the process group and the sizes."""

    stands_for = "AllReduceFusionWorkspace"
    mc_ptr = 1
    """The multicast address. A nonzero value tells vLLM that the GPUs are on an NVSwitch."""

    def __init__(self, backend: str, group: Any, capacity: int) -> None:
        self.backend, self.group, self.capacity = backend, group, capacity
        self.rank, self.world_size = group.rank(), group.size()

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: torch.dtype, **tuning: Any
    ) -> bool:
        return num_tokens * hidden_dim * dtype.itemsize <= self.capacity

    def destroy(self) -> None:
        """Do nothing, because the workspace holds no memory."""


@provides("flashinfer.comm.create_allreduce_fusion_workspace")
def create_allreduce_fusion_workspace(
    backend: str,
    world_size: int,
    rank: int,
    max_token_num: int,
    hidden_dim: int,
    dtype: torch.dtype,
    comm_backend: TorchDistBackend,
    group: Any = None,
) -> Workspace:
    capacity = max_token_num * hidden_dim * dtype.itemsize
    return Workspace(backend, group or comm_backend.group, capacity)


def _quantize(out: Tensor, scales_out: Tensor | None, normed: Tensor, scale: Any) -> None:
    """Write `normed` to `out`: in NVFP4 if `scales_out` is given, and otherwise in fp8."""
    if scales_out is None:
        out.copy_(to_fp8(normed.float() / scale, out.dtype))
    else:
        fp4.store_nvfp4(out, scales_out, normed, scale)


@library_kernel("flashinfer.comm.allreduce_fusion")
def allreduce_fusion(
    input: Tensor,
    workspace: Workspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Any = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    *,
    weight_bias: float = 0.0,
) -> Tensor:
    """Sum `input` over the ranks, apply the steps of `pattern`, and return the last output.

    The sum plus `residual_in` goes to `residual_out`, its RMS norm to `norm_out`, and the quantized
    norm to `quant_out` and `scale_out`. The norm's weight is `rms_gamma + weight_bias`.
    """

    def all_reduce(out: Tensor, source: Tensor) -> None:
        out.copy_(all_reduced(source, workspace.group))

    def fused_all_reduce(source: Tensor, residual: Tensor, weight: Tensor, *rest: Any) -> None:
        sum_out, norm_out, quant_out, scale_out, scale = rest
        total = all_reduced(source, workspace.group) + residual
        normed = normalised(total, weight.float() + weight_bias, rms_eps).to(total.dtype)
        if sum_out is not None:
            sum_out.copy_(total)
        if norm_out is not None:
            norm_out.copy_(normed)
        if quant_out is not None:
            _quantize(quant_out, scale_out, normed, scale)

    if pattern == Pattern.kAllReduce:
        output = torch.empty_like(input) if output is None else output
        launch_on_host(all_reduce, output, input)
        return output
    if residual_in is None or rms_gamma is None:
        raise CudaError("FlashInfer's fused all-reduce and norm needs residual_in and rms_gamma")
    if pattern == Pattern.kARResidualRMSNorm:
        norm_out, quant_out = torch.empty_like(input) if norm_out is None else norm_out, None
    elif quant_out is None:
        raise NoStandInError.naming("allreduce_fusion with quantization and no quant_out")
    elif pattern in (Pattern.kARResidualRMSNormFP8Quant, Pattern.kARResidualRMSNormFP4Quant):
        norm_out = None
    outputs = (residual_out, norm_out, quant_out, scale_out)
    launch_on_host(fused_all_reduce, input, residual_in, rms_gamma, *outputs, scale_factor)
    return next(each for each in (quant_out, norm_out) if each is not None)
