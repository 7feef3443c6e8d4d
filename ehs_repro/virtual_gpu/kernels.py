"""Stand-ins for the compiled kernels that vLLM loads as `torch.ops._C`.

Kept: the result, and which arguments are overwritten. Whoever holds on to the input
of an in-place kernel sees it change, as on a GPU. Dropped: the order of rounding.
"""

from typing import Any

import torch

from .errors import NoStandInError
from .stand_in import replace

_library = torch.library.Library("_C", "FRAGMENT")


def _normalised(x: torch.Tensor, weight: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    wide = x.float()
    scaled = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)
    return scaled if weight is None else scaled * weight


def _rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> None:
    out.copy_(_normalised(x, weight, eps))


def _fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> None:
    residual.add_(x)
    x.copy_(_normalised(residual, weight, eps))


_STAND_INS: dict[str, Any] = {
    "rms_norm(Tensor(a!) out, Tensor x, Tensor? weight, float eps) -> ()": _rms_norm,
    "fused_add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps) -> ()": (
        _fused_add_rms_norm
    ),
    "weak_ref_tensor(Tensor(a) x) -> Tensor(a)": lambda x: x.view(x.shape),
}


def _name_missing_kernels() -> None:
    look_up = torch._ops._OpNamespace.__getattr__

    def look_up_or_explain(namespace: Any, name: str) -> Any:
        try:
            return look_up(namespace, name)
        except AttributeError:
            if not namespace.name.startswith(("_C", "_moe_C", "_vllm_", "_flashmla")):
                raise
            raise NoStandInError(
                f"the compiled kernel torch.ops.{namespace.name}.{name} has no stand-in on the "
                "virtual GPU; it needs a real one"
            ) from None

    replace(torch._ops._OpNamespace, __getattr__=look_up_or_explain)


def install() -> None:
    for schema, kernel in _STAND_INS.items():
        _library.impl(_library.define(schema), kernel, "CompositeExplicitAutograd")
    _name_missing_kernels()
