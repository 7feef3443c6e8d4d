"""A CPU implementation of the quantized MoE matmul that Inkling2 takes from the Humming library.

NVFP4 and MXFP8 weights are dequantized, and multiplied in float32.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import as_kernel, launch_on_host
from ..kernels import fp4
from ..kernels.marlin import rows_by_expert
from ..libraries.moe_formats import dequantize_mxfp8
from ..replacing import replace, when_imported


def _dequantized(weight: Tensor, scales: Tensor) -> Tensor:
    """Return float32 weights from packed NVFP4 (uint8) or MXFP8 weights and their block scales."""
    if weight.dtype == torch.uint8:
        return fp4.dequantize_nvfp4(weight, scales)
    return dequantize_mxfp8(weight, scales)


def _init_without_repacking(experts: Any, weights: dict[str, Any], *unused: Any) -> None:
    """Replace HummingExperts.__init__, and store the weights without repacking them.

    Only Humming's own kernels read the repacked layout.
    """
    keys = ("weight", "weight_scale", "weight_scale_2")
    experts.tensors = {
        name: {
            key: each for key, each in zip(keys, tensors_of_layer, strict=True) if each is not None
        }
        for name, tensors_of_layer in weights.items()
    }
    experts.tunings = {name: [] for name in weights}
    experts.num_experts = len(first := weights["w13"][0])
    experts.locks = first.new_zeros(1, dtype=torch.int32)


@as_kernel
def _gemm(
    experts: Any, name: str, inputs: Tensor, count: int, routing: Any, top_k: int, *unused: Any
) -> Tensor:
    """Replace HummingExperts._gemm: multiply each routed row by the weights of its expert.

    `name` selects the weights, such as "w13". `count` is the number of (token, expert) pairs, and
    `routing` holds the outputs of `moe_align_block_size`.
    """

    def humming_gemm(
        out: Tensor, inputs: Tensor, weight: Tensor, scales: Tensor, outer: Any, *routing: Tensor
    ) -> None:
        choices, owners, total = routing
        for expert, rows in rows_by_expert(choices, owners, total, block, count):
            product = inputs[rows // top_k].float() @ _dequantized(weight[expert], scales[expert]).T
            out[rows] = (product if outer is None else product * outer[expert]).to(out.dtype)

    tensors_of_layer, block = experts.tensors[name], experts._block_m(name, count)
    out = inputs.new_empty((count, tensors_of_layer["weight"].shape[1]))
    weights = (
        tensors_of_layer["weight"],
        tensors_of_layer["weight_scale"],
        tensors_of_layer.get("weight_scale_2"),
    )
    launch_on_host(humming_gemm, out, inputs, *weights, *routing, costly=True)
    return out


def _prepare(module: ModuleType) -> None:
    replace(module.HummingExperts, __init__=_init_without_repacking, _gemm=_gemm)


def install() -> None:
    when_imported("vllm.models.inkling2.nvidia.ops.moe_sm90", optional=True)(_prepare)
