"""Replaces TileLang's hyper-connection (mHC) kernels, mostly with vLLM's torch equivalents.

A model with hyper-connections has several residual streams. In this module, "streams" means those,
and not CUDA streams.
"""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cuda.launches import as_kernel, launch_on_host
from ..cuda.operators import override
from ..environment import gpu_model
from ..kernels.mhc import pre_norm
from ..kernels.norms import normalised
from ..paths_taken import denied
from ..replacing import IfPresent, around, replace, unimplemented, when_imported
from ..stubs import make_stub, provide_module

KernelArguments = SimpleNamespace
"""The arguments of one call, under the parameter names of vLLM's TileLang function."""

_SETTINGS = ("fn", "hc_scale", "hc_base", "rms_eps", "hc_pre_eps", "hc_sinkhorn_eps")
_MIX_SETTINGS = ("hc_post_mult_value", "sinkhorn_repeat")


def _torch_equivalents() -> Any:
    """Return vLLM's module of torch implementations of the mHC kernels."""
    from vllm.model_executor.kernels.mhc import torch as equivalents

    return equivalents


def _settings(arguments: KernelArguments) -> list[Any]:
    return [getattr(arguments, name) for name in _SETTINGS + _MIX_SETTINGS]


def _normed(x: Tensor, arguments: KernelArguments) -> Tensor:
    """Return `x` RMS-normalized with `arguments.norm_weight`, or unchanged if that is None."""
    if arguments.norm_weight is None:
        return x
    return normalised(x, arguments.norm_weight, arguments.norm_eps).to(x.dtype)


def _pre_in_torch(arguments: KernelArguments, streams: Tensor | None = None) -> tuple[Tensor, ...]:
    """Mix the residual streams (by default `arguments.residual`) into a sublayer's input.

    Return the weights of the sublayer's output in each stream, the matrix that mixes the streams
    with each other, and the input. The input is RMS-normalized if the call has a norm weight.
    """
    streams = arguments.residual if streams is None else streams
    gains, mix, x = _torch_equivalents().mhc_pre_torch(streams, *_settings(arguments))
    return gains, mix, _normed(x, arguments)


def _pre_broadcast_in_torch(arguments: KernelArguments) -> tuple[Tensor, ...]:
    """Copy one residual into every residual stream, then mix the streams into a sublayer's input.

    Return four tensors: the streams, the weights of the sublayer's output in each stream, the
    matrix that mixes the streams with each other, and the sublayer's input.
    """
    x = arguments.residual
    streams = x[:, None].repeat(1, arguments.fn.shape[1] // x.shape[1], 1)
    return streams, *_pre_in_torch(arguments, streams)


def _post_in_torch(arguments: KernelArguments) -> Tensor:
    """Mix a sublayer's output into a hyper-connection model's residual streams, and return them."""
    return _torch_equivalents().mhc_post_torch(
        arguments.x, arguments.residual, arguments.post_layer_mix, arguments.comb_res_mix
    )


def _post_pre_in_torch(arguments: KernelArguments) -> tuple[Tensor, ...]:
    """Mix a sublayer's output into the residual streams, then compute the next sublayer's input.

    Return four tensors: the new streams, the weights of the next sublayer's output in each stream,
    the matrix that mixes the streams with each other, and the next sublayer's input.
    """
    streams = _post_in_torch(arguments)
    if getattr(arguments, "reuse_residual", False):
        streams = arguments.residual.copy_(streams)
    return streams, *_pre_in_torch(arguments, streams)


def _head_in_torch(arguments: KernelArguments) -> Tensor:
    """Reduce the residual streams to one hidden state for each token, after the last layer."""
    streams = arguments.hs_flat
    logits = normalised(streams.flatten(1), None, arguments.rms_eps) @ arguments.fn.T
    shares = torch.sigmoid(logits * arguments.hc_scale + arguments.hc_base) + arguments.hc_eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def _pre_delayed_in_torch(
    arguments: KernelArguments, streams: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Mix the residual streams into a sublayer's input, with weights from the previous sublayer.

    DeepSeek V4.1 does this. Return four tensors: the weights of this sublayer's output in each
    stream, the matrix that mixes the streams with each other, this sublayer's input, and the
    weights with which the next sublayer will mix the streams into its own input.
    """
    streams, x = (arguments.residual, arguments.x) if streams is None else (streams, None)
    gains, mix, x, shares = _torch_equivalents().mhc_pre_delayed_torch(
        streams, *_settings(arguments), arguments.pre_mix, x
    )
    return gains, mix, _normed(x, arguments), shares


def _post_pre_delayed_in_torch(arguments: KernelArguments) -> tuple[Tensor, ...]:
    """Mix a sublayer's output into the residual streams, then compute DeepSeek V4.1's next input.

    Return the new streams, the results of `_pre_delayed_in_torch`, and the mean of the streams as
    the auxiliary hidden state. That mean is an empty tensor unless `capture_aux` is set.
    """
    streams = _post_in_torch(arguments)
    mean = (
        streams.mean(1)
        if arguments.capture_aux
        else arguments.x.new_empty((0, arguments.x.shape[1]))
    )
    return streams, *_pre_delayed_in_torch(arguments, streams), mean


_IMPLEMENTATIONS: dict[str, Callable[[KernelArguments], Any]] = {
    "mhc_pre_tilelang": _pre_in_torch,
    "mhc_pre_broadcast_tilelang": _pre_broadcast_in_torch,
    "mhc_post_tilelang": _post_in_torch,
    "_mhc_fused_post_pre_tilelang_impl": _post_pre_in_torch,
    "hc_head_fused_kernel_tilelang": _head_in_torch,
    "mhc_pre_delayed_tilelang": _pre_delayed_in_torch,
    "mhc_fused_post_pre_delayed_tilelang": _post_pre_delayed_in_torch,
}


def _with_signature_of(
    original: Callable[..., Any], implementation: Callable[[KernelArguments], Any]
) -> Callable[..., Any]:
    """Return a function that takes the arguments of `original` and calls `implementation`.

    `implementation` receives one namespace, with every argument under its parameter name.
    """
    signature = inspect.signature(original)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return implementation(KernelArguments(**bound.arguments))

    return call


def _replace_tilelang_kernels(module: ModuleType) -> None:
    """Replace the TileLang functions in `module`, and the `torch.ops.vllm` operators built on them.

    Both are needed, because some models call the functions and others call the operators.
    """
    for name in _IMPLEMENTATIONS.keys() & vars(module).keys():
        implementation = _with_signature_of(getattr(module, name), _IMPLEMENTATIONS[name])
        replace(module, **{name: implementation})
        if hasattr(torch.ops.vllm, name):
            override(f"vllm::{name}", implementation)


def _replace_pre_norm_kernel(warmup: ModuleType) -> None:
    """Replace the TileLang kernel that DeepSeek V4.1 launches directly in a B200's CUDA graphs."""

    @as_kernel
    def launch(kernel: object, *tensors: Tensor, **settings: Any) -> None:
        launch_on_host(pre_norm, *tensors, **settings)

    if hasattr(warmup, "MHCPreNormKernel"):
        replace(warmup.MHCPreNormKernel, __call__=launch)


def _cute_dsl_token_limit() -> int:
    """Return 0 tokens, which keeps vLLM from using the CuTe DSL kernel for small batches."""
    if gpu_model() == "h100":
        denied("the CuTe DSL kernel for DeepSeek V4.1's hyper-connections")
    return 0


def _record_unused_mega_mhc(module: ModuleType) -> None:
    """Record that a scaled-down model is too narrow for the kernel that a B200 would use."""

    @around(module, "is_mega_mhc_supported", optional=True)
    def is_supported(original: Any, *args: Any) -> bool:
        feature = "DeepGEMM's mega_mhc, which needs a hidden size that is a multiple of 1024"
        return original(*args) or (gpu_model() == "b200" and denied(feature))


def install() -> None:
    # Models import their TileLang kernels to register them for a warm-up, which is skipped.
    provide_module(
        "vllm.tilelang_utils",
        T=make_stub("tilelang.language"),
        tilelang=make_stub("tilelang"),
        tilelang_jit=lambda kernel: unimplemented(f"the TileLang kernel {kernel.__name__}"),
    )
    when_imported("vllm.model_executor.kernels.mhc.warmup", optional=True)(_replace_pre_norm_kernel)
    when_imported("vllm.model_executor.kernels.mhc.tilelang", optional=True)(
        _replace_tilelang_kernels
    )
    when_imported("vllm.models.deepseek_v41.nvidia.ops.mhc", optional=True)(
        lambda module: replace(module, ampere_mhc_max_tokens=IfPresent(_cute_dsl_token_limit))
    )
    when_imported("vllm.models.deepseek_v41.nvidia.ops.mega_mhc", optional=True)(
        _record_unused_mega_mhc
    )
