"""DeepGEMM's kernels for hyper-connections (mHC), which DeepSeek V4.1 uses on a B200."""

from typing import Any

from torch import Tensor

from ..cuda.launches import launch_on_host
from ..errors import NoStandInError
from ..kernels.mhc import pre_norm
from .registry import library_kernel


@library_kernel("deep_gemm.tf32_hc_prenorm_gemm")
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """Write `a @ b.T` to `d`, and the sum of each row's squares to `sqr_sum`.

    With `num_splits`, both outputs have a first dimension of partial sums, which the caller adds.
    """

    def prenorm_gemm(a: Tensor, b: Tensor, products: Tensor, square_sums: Tensor) -> None:
        parts = (each.float().tensor_split(len(products), dim=1) for each in (a, b))
        for split, (x, weights) in enumerate(zip(*parts, strict=True)):
            products[split], square_sums[split] = x @ weights.T, x.square().sum(1)

    outputs = (d[None], sqr_sum[None]) if num_splits is None else (d, sqr_sum)
    launch_on_host(prenorm_gemm, a, b, *outputs)


def _post_and_pre(*tensors: Tensor, **settings: Any) -> None:
    x, streams, shares, gains, mix, projection, scale, base, norm_weight = tensors[:9]
    new_streams, new_shares, new_gains, new_mix, layer_input = tensors[9:]
    new_streams.copy_(mix.mT @ streams.float() + gains * x[:, None])
    flat = new_streams.flatten(1).float()
    pre_norm(
        (flat @ projection.T)[None],
        flat.square().sum(1)[None],
        scale,
        base,
        new_streams,
        new_gains[..., 0],
        new_mix.flatten(1),
        layer_input,
        norm_weight,
        shares[..., 0],
        new_shares[..., 0],
        layer_input,
        rms_numel=flat.shape[1],
        use_pre_mix_in=True,
        **settings,
    )


@library_kernel("deep_gemm.mega_mhc")
def mega_mhc(
    x: Tensor,
    residual: Tensor,
    shifted_prev_mix: Tensor,
    post_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    mix_scales: Tensor,
    mix_bases: Tensor,
    hc_mult: int,
    hc_norm_eps: float,
    hc_pre_eps: float,
    hc_post_scale: float,
    sinkhorn_eps: float,
    num_sinkhorn_iters: int,
    rmsnorm_weight: Tensor,
    rmsnorm_eps: float,
    rmsnorm_scale: float,
    new_residual: Tensor,
    new_prev_mix: Tensor,
    new_post_mix: Tensor,
    new_comb_res_mix: Tensor,
    y_bf16: Tensor | None = None,
    **fp8_outputs: Any,
) -> None:
    """Mix a sublayer's output `x` into the residual streams, and compute the next one's input."""
    if y_bf16 is None or fp8_outputs or rmsnorm_scale != 1:
        raise NoStandInError.naming("deep_gemm.mega_mhc with a scaled or fp8 output")
    inputs = x, residual, shifted_prev_mix, post_mix, comb_res_mix
    weights = fn, mix_scales, mix_bases, rmsnorm_weight
    outputs = new_residual, new_prev_mix, new_post_mix, new_comb_res_mix, y_bf16
    launch_on_host(
        _post_and_pre,
        *inputs,
        *weights,
        *outputs,
        rms_eps=hc_norm_eps,
        hc_pre_eps=hc_pre_eps,
        hc_post_mult_value=hc_post_scale,
        hc_sinkhorn_eps=sinkhorn_eps,
        sinkhorn_repeat=num_sinkhorn_iters,
        norm_eps=rmsnorm_eps,
    )
