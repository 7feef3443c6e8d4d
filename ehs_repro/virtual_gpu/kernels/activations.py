"""Activation kernels. Each writes `out` and leaves its input unchanged. Most use float32."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .registry import kernel

_gelu_tanh = functools.partial(functional.gelu, approximate="tanh")


def silu_and_mul(x: Tensor) -> Tensor:
    """Return the gated SiLU in the dtype of `x`. As on a GPU, the SiLU is rounded first."""
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


@kernel("_C::silu_and_mul")
def _silu_and_mul(out: Tensor, x: Tensor) -> None:
    out.copy_(silu_and_mul(x).view(out.shape))


def _clamped_silu(
    gate: Tensor, up: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _soft_capped_silu(gate: Tensor, up: Tensor, cap: float = 1.0, up_cap: float = -1.0) -> Tensor:
    up = up_cap * torch.tanh(up / up_cap) if up_cap > 0 else up
    return cap * torch.tanh(gate / cap) * torch.sigmoid(gate) * up


_UNSPLIT: dict[str, Callable[..., Tensor]] = {
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu_squared": lambda x: x.relu().square(),
    "muse_spark_mul_tanh_soft_cap": lambda x, scale, cap: cap * torch.tanh(x * scale / cap),
    # Here the gate and up values are interleaved. In `_GATED`, each takes half of the input.
    "swigluoai_and_mul": lambda x, alpha=1.702, limit=7.0: _clamped_silu(
        x[..., ::2], x[..., 1::2], limit, alpha, 1.0
    ),
}
_GATED: dict[str, Callable[..., Tensor]] = {
    "silu_and_mul_with_clamp": _clamped_silu,
    "situ_and_mul": _soft_capped_silu,
    "mul_and_silu": lambda up, gate: up * functional.silu(gate),
    "gelu_and_mul": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh_and_mul": lambda gate, up: _gelu_tanh(gate) * up,
    "fatrelu_and_mul": lambda gate, up, threshold: functional.threshold(gate, threshold, 0) * up,
}


def _register(name: str, function: Callable[..., Tensor], parts: int) -> None:
    """Register `function` as the CPU kernel of vLLM's activation operator `_C::name`.

    The input is split along its last dimension into `parts` equal tensors, such as the gate and the
    up projection. `function` receives them in float32, followed by the operator's scalar arguments.
    """

    @kernel(f"_C::{name}")
    def activation(out: Tensor, x: Tensor, *settings: float) -> None:
        out.copy_(function(*x.float().chunk(parts, -1), *settings).view(out.shape))


for _parts, _table in ((1, _UNSPLIT), (2, _GATED)):
    for _name, _function in _table.items():
        _register(_name, _function, _parts)
