"""TileLang's kernels for a residual of several streams, made of vLLM's own torch twins."""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.operators import override
from ..kernels.norms import normalised
from ..replacing import IfPresent, replace, returning, when_imported

Given = SimpleNamespace
"""A call's arguments, under the names that the kernel's own binding has for them."""

_SETTINGS = ("fn", "hc_scale", "hc_base", "rms_eps", "hc_pre_eps", "hc_sinkhorn_eps")
_SETTINGS_OF_THE_MIX = ("hc_post_mult_value", "sinkhorn_repeat")


def _twins() -> Any:
    from vllm.model_executor.kernels.mhc import torch as twins

    return twins


def _settings(given: Given) -> list[Any]:
    return [getattr(given, name) for name in _SETTINGS + _SETTINGS_OF_THE_MIX]


def _normed(x: Tensor, given: Given) -> Tensor:
    if given.norm_weight is None:
        return x
    return normalised(x, given.norm_weight, given.norm_eps).to(x.dtype)


def _before(given: Given, streams: Tensor | None = None) -> tuple[Tensor, ...]:
    streams = given.residual if streams is None else streams
    gains, mix, x = _twins().mhc_pre_torch(streams, *_settings(given))
    return gains, mix, _normed(x, given)


def _first(given: Given) -> tuple[Tensor, ...]:
    x = given.residual
    streams = x[:, None].repeat(1, given.fn.shape[1] // x.shape[1], 1)
    return streams, *_before(given, streams)


def _after(given: Given) -> Tensor:
    return _twins().mhc_post_torch(
        given.x, given.residual, given.post_layer_mix, given.comb_res_mix
    )


def _between(given: Given) -> tuple[Tensor, ...]:
    streams = _after(given)
    if getattr(given, "reuse_residual", False):
        streams = given.residual.copy_(streams)
    return streams, *_before(given, streams)


def _last(given: Given) -> Tensor:
    streams = given.hs_flat
    logits = normalised(streams.flatten(1), None, given.rms_eps) @ given.fn.T
    shares = torch.sigmoid(logits * given.hc_scale + given.hc_base) + given.hc_eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def _before_a_step_late(given: Given, streams: Tensor | None = None) -> tuple[Tensor, ...]:
    """DeepSeek V4.1 mixes a sublayer's input by the shares that the one before has computed."""
    streams, x = (given.residual, given.x) if streams is None else (streams, None)
    gains, mix, x, shares = _twins().mhc_pre_delayed_torch(
        streams, *_settings(given), given.pre_mix, x
    )
    return gains, mix, _normed(x, given), shares


def _between_a_step_late(given: Given) -> tuple[Tensor, ...]:
    streams = _after(given)
    mean = streams.mean(1) if given.capture_aux else given.x.new_empty((0, given.x.shape[1]))
    return streams, *_before_a_step_late(given, streams), mean


_STAND_INS: dict[str, Callable[[Given], Any]] = {
    "mhc_pre_tilelang": _before,
    "mhc_pre_broadcast_tilelang": _first,
    "mhc_post_tilelang": _after,
    "_mhc_fused_post_pre_tilelang_impl": _between,
    "hc_head_fused_kernel_tilelang": _last,
    "mhc_pre_delayed_tilelang": _before_a_step_late,
    "mhc_fused_post_pre_delayed_tilelang": _between_a_step_late,
}


def _called_as(
    original: Callable[..., Any], stand_in: Callable[[Given], Any]
) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return stand_in(Given(**bound.arguments))

    return call


def _stand_in(module: ModuleType) -> None:
    """Some models call the functions, and others the operators that are made of them."""
    for name in _STAND_INS.keys() & vars(module).keys():
        stand_in = _called_as(getattr(module, name), _STAND_INS[name])
        replace(module, **{name: stand_in})
        if hasattr(torch.ops.vllm, name):
            override(f"vllm::{name}", stand_in)


def install() -> None:
    when_imported("vllm.model_executor.kernels.mhc.tilelang", optional=True)(_stand_in)
    when_imported("vllm.models.deepseek_v41.nvidia.ops.mhc", optional=True)(  # In the CuTe DSL.
        lambda module: replace(module, ampere_mhc_max_tokens=IfPresent(returning(0)))
    )
