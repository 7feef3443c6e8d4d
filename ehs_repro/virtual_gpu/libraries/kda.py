"""FlashInfer's fused KDA decode, which verifies draft tokens on a B200."""

from torch import Tensor

from ..cuda.launches import launch_on_host
from ..kernels.kda_decode import decode
from .registry import library_kernel


@library_kernel(
    "flashinfer.kda_decode.packed_fused_kda_decode", "flashinfer.packed_fused_kda_decode"
)
def packed_fused_kda_decode(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    state: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    lower_bound: float | None = -5.0,
    norm_eps: float = 1e-5,
    output: Tensor | None = None,
    *,
    query_start_loc: Tensor,
    num_accepted_tokens: Tensor,
) -> Tensor:
    output = x.new_empty(raw_gate.shape) if output is None else output
    launch_on_host(
        decode,
        *(x, weight, None, conv_state, raw_gate, raw_beta, A_log, dt_bias, state_indices, state),
        *(output, lower_bound, output_gate, norm_weight, norm_eps),
        starts=query_start_loc,
        accepted=num_accepted_tokens,
        costly=True,
    )
    return output
