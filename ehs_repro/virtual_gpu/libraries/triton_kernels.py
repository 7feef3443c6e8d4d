"""The part of OpenAI's `triton_kernels` package, version 3.5.1, that runs gpt-oss on an H100.

vLLM passes the weights through `convert_layout`, and never looks inside the result. So the weights
here keep their layout, where the real package swizzles them.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels import fp4
from ..kernels.experts import top_indices
from .moe_enums import ActivationType
from .moe_experts import gated_activation
from .registry import library_kernel, provides

PACKAGE = "triton_kernels"

provides(f"{PACKAGE}.__file__")(__file__)  # vLLM logs it.
# These classes only hold the keyword arguments that they are given.
provides(
    f"{PACKAGE}.numerics.InFlexData",
    f"{PACKAGE}.matmul_ogs.FlexCtx",
    f"{PACKAGE}.matmul_ogs.PrecisionConfig",
    f"{PACKAGE}.tensor_details.layout.StridedLayout",
)(type("Options", (SimpleNamespace,), {}))
provides(f"{PACKAGE}.tensor.FP4")("fp4")
provides(f"{PACKAGE}.tensor.BIT")("bit")
SWIGLU = provides(f"{PACKAGE}.swiglu.swiglu_fn")(object())


@provides(
    f"{PACKAGE}.tensor_details.layout.make_default_matmul_mxfp4_w_layout",
    f"{PACKAGE}.tensor_details.layout.make_default_matmul_mxfp4_w_scale_layout",
)
def _default_layout(mx_axis: int, num_warps: int = 8) -> tuple[None, dict[str, Any]]:
    return None, {}


@provides(f"{PACKAGE}.matmul_ogs_details.opt_flags.update_opt_flags_constraints")
def _update_opt_flags_constraints(constraints: dict[str, Any]) -> None:
    """Ignore the constraints, which only choose the kernel's tiles."""


@provides(f"{PACKAGE}.tensor.Tensor", f"{PACKAGE}.tensor.Bitmatrix")
class PackedTensor:
    """A tensor whose `shape` counts elements that may be smaller than a byte."""

    def __init__(
        self, storage: Tensor, shape: list[int], shape_max: Any = None, scratchpad: Any = None
    ) -> None:
        self.storage, self.shape, self.ndim = SimpleNamespace(data=storage), shape, len(shape)

    def size(self, i: int | None = None) -> Any:
        return self.shape if i is None else self.shape[i]


@provides(f"{PACKAGE}.tensor.wrap_torch_tensor")
def wrap_torch_tensor(torch_tensor: Tensor, dtype: str | None = None) -> PackedTensor:
    """Wrap a tensor. With `dtype` FP4, its contiguous dimension holds two values in each byte."""
    shape = list(torch_tensor.shape)
    shape[torch_tensor.stride().index(1)] *= 2 if dtype == "fp4" else 1
    return PackedTensor(torch_tensor, shape)


@provides(f"{PACKAGE}.tensor.convert_layout")
def convert_layout(tensor: PackedTensor, layout_cls: Any, **layout_kwargs: Any) -> PackedTensor:
    """Return a copy of `tensor`."""
    return PackedTensor(tensor.storage.data.clone(), tensor.shape)


@provides(f"{PACKAGE}.matmul_ogs.FnSpecs")
@dataclass
class FnSpecs:
    """Names a function that is fused into the matmul."""

    name: str
    fn: Any
    fn_arg_names: tuple[str, ...]


@provides(f"{PACKAGE}.matmul_ogs.FusedActivation")
@dataclass
class FusedActivation:
    """An activation with its arguments, which turns `reduction_n` columns into one."""

    specs: FnSpecs
    fn_args: tuple[Any, ...]
    reduction_n: int


@provides(f"{PACKAGE}.matmul_ogs.GatherIndx", f"{PACKAGE}.matmul_ogs.ScatterIndx")
@dataclass
class Permutation:
    """Moves row `src_indx[i]` to row i. `dst_indx` is the inverse, and -1 marks no row."""

    src_indx: Tensor
    dst_indx: Tensor


@provides(f"{PACKAGE}.matmul_ogs.RoutingData")
@dataclass
class RoutingData:
    """The routing weights sorted by expert, each expert's number of tokens, and the counts."""

    gate_scal: Tensor
    expt_hist: Tensor
    n_expts_tot: int
    n_expts_act: int


Routing = tuple[RoutingData, Permutation, Permutation]


@library_kernel(f"{PACKAGE}.topk.topk")
def topk(x: Tensor, k: int, apply_softmax: bool = True) -> tuple[Tensor, Tensor, PackedTensor]:
    """Return each row's top values and their indices in rising order, and those as a bit mask."""

    def select(values: Tensor, ids: Tensor, words: Tensor, x: Tensor) -> None:
        chosen = top_indices(x.float(), k).sort().values
        picked = x.float().gather(1, chosen)
        values.copy_(picked.softmax(1) if apply_softmax else picked)
        ids.copy_(chosen)
        bits = torch.zeros(words.shape, dtype=torch.int64)
        words.view(torch.int32).copy_(bits.scatter_add_(1, chosen // 32, 1 << chosen % 32))

    values = x.new_empty((len(x), k))
    ids = torch.empty_like(values, dtype=torch.int16)
    words = x.new_empty((len(x), -(-x.shape[1] // 32)), dtype=torch.uint32)
    launch_on_host(select, values, ids, words, x)
    return values, ids, PackedTensor(words, [len(x), words.shape[1] * 32])


@library_kernel(f"{PACKAGE}.routing.routing_from_bitmatrix")
def routing_from_bitmatrix(
    bitmatrix: PackedTensor,
    expt_scal: Tensor,
    expt_indx: Tensor,
    n_expts_tot: int,
    n_expts_act: int,
) -> Routing:
    """Sort the (token, expert) pairs by expert, without those of expert -1."""

    def sort_tokens(
        gates: Tensor, counts: Tensor, order: Tensor, rows: Tensor, *inputs: Tensor
    ) -> None:
        words, weights, ids = inputs[0].view(torch.int32), inputs[1].flatten(), inputs[2].flatten()
        bits = words[..., None] >> torch.arange(32) & 1
        counts.copy_(bits.sum(0).flatten()[:n_expts_tot])
        kept = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        order.fill_(-1)[: len(kept)] = kept
        rows.fill_(-1)[kept] = torch.arange(len(kept), dtype=rows.dtype)
        gates[: len(kept)] = weights[kept]

    gates = expt_scal.new_empty(expt_scal.numel())
    counts = gates.new_empty(n_expts_tot, dtype=torch.int32)
    order, rows = (torch.empty_like(gates, dtype=torch.int32) for _ in range(2))
    inputs = (bitmatrix.storage.data, expt_scal, expt_indx)
    launch_on_host(sort_tokens, gates, counts, order, rows, *inputs)
    data = RoutingData(gates, counts, n_expts_tot, n_expts_act)
    return data, Permutation(order, rows), Permutation(rows, order)


@library_kernel(f"{PACKAGE}.routing.routing")
def routing(logits: Tensor, n_expts_act: int, sm_first: bool = False) -> Routing:
    """Choose each token's experts, with the softmax before or after that, and sort the pairs."""
    scores = logits.softmax(-1) if sm_first else logits
    weights, ids, bitmatrix = topk(scores, n_expts_act, apply_softmax=not sm_first)
    return routing_from_bitmatrix(bitmatrix, weights, ids, logits.shape[-1], n_expts_act)


def _mxfp4_matrix(packed: Tensor, scales: Tensor) -> Tensor:
    """Return one expert's weight as [inputs, outputs]. The scales may have padding rows."""
    return fp4.dequantize_mxfp4(packed.T, scales[: 2 * len(packed) // fp4.MXFP4_BLOCK].T).T


@library_kernel(f"{PACKAGE}.matmul_ogs.matmul_ogs")
def matmul_ogs(
    x: Tensor,
    w: PackedTensor,
    bias: Tensor | None,
    routing_data: RoutingData,
    gather_indx: Permutation | None = None,
    scatter_indx: Permutation | None = None,
    precision_config: Any = None,
    betas: Tensor | None = None,
    gammas: Tensor | None = None,
    out_alpha: float | None = None,
    y: Tensor | None = None,
    fused_activation: FusedActivation | None = None,
) -> Tensor:
    """Multiply rows that are sorted by expert with their experts' MXFP4 weights, into `y`.

    `gather_indx` first picks each pair's token from `x`. The activation follows the bias, and
    `gammas` scales the rows last. `scatter_indx` then adds up each token's rows.
    """
    top_k = routing_data.n_expts_act

    def multiply(
        y: Tensor, x: Tensor, w: Tensor, scales: Tensor, counts: Tensor, *rest: Any
    ) -> None:
        bias, gammas, sources, targets = rest
        total = torch.zeros(y.shape)
        stop = 0
        for expert, count in enumerate(counts.tolist()):
            if not count:
                continue
            own, stop = slice(stop, stop + count), stop + count
            rows = x[own if sources is None else sources[own] // top_k].float()
            rows = rows @ _mxfp4_matrix(w[expert], scales[expert])
            rows = rows if bias is None else rows + bias[expert]
            if fused_activation:
                alpha, limit = fused_activation.fn_args
                up, gate = rows[:, 1::2], rows[:, 0::2]
                rows = gated_activation(ActivationType.Swiglu, up, gate, alpha, 1.0, limit)
            rows = (rows if gammas is None else rows * gammas[own, None]).to(y.dtype)
            if targets is None:
                y[own] = rows
            else:
                total.index_add_(0, targets[own] // top_k, rows.float())
        if targets is not None:
            y.copy_(total)

    is_other_activation = fused_activation and fused_activation.specs.fn is not SWIGLU
    is_mxfp4 = hasattr(precision_config, "weight_scale")
    if y is None or betas is not None or out_alpha or is_other_activation or not is_mxfp4:
        raise NoStandInError.naming("matmul_ogs for other than gpt-oss's MXFP4 experts")
    launch_on_host(
        multiply,
        y.view(y.shape[-2:]),
        x,
        w.storage.data,
        precision_config.weight_scale.storage.data,
        routing_data.expt_hist,
        bias,
        gammas,
        gather_indx and gather_indx.src_indx,
        scatter_indx and scatter_indx.dst_indx,
        costly=True,
    )
    return y.view(y.shape[-2:])
