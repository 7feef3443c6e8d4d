"""vLLM's kernels for the gated delta rule, the recurrence of Gated DeltaNet (GDN) and KDA layers.

KDA differs from GDN in having one decay factor for each key channel.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.launches import launch_on_host
from ..errors import IllegalAddressError
from .norms import normalised
from .registry import binding


def state_at(cache: Tensor, slot: int) -> Tensor:
    """Return a view of one slot of a state cache. Raise IllegalAddressError if there is none."""
    if not 0 <= slot < len(cache):
        raise IllegalAddressError(f"a recurrent kernel accessed state {slot} of {len(cache)}")
    return cache[slot]


def l2_normalised(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule_steps(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> Iterator[Tensor]:
    """Advance `state` in place by one token at a time, and yield each token's output.

    `state` is float32, with the shape [heads, value size, key size]. `q`, `k` and `v` are [tokens,
    heads, size], and may have fewer heads than the state. `q` is already scaled. `decay` is
    [tokens, heads, 1] for GDN, and [tokens, heads, key size] for KDA. `beta` is [tokens, heads].
    """
    q, k, v = (x.float().repeat_interleave(len(state) // x.shape[1], 1) for x in (q, k, v))
    for query, key, value, factor, rate in zip(q, k, v, decay, beta, strict=True):
        state *= factor[:, None]
        error = value[..., None] - state @ key[..., None]
        state.baddbmm_(error * rate[:, None, None], key[:, None])
        yield (state @ query[..., None])[..., 0]


def bounded_decay(gate: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float) -> Tensor:
    """Return KDA's decay factors, whose logarithms lie between `lower_bound` and zero."""
    logits = a_log.exp().view(-1, 1) * (gate.float() + dt_bias.view(gate.shape[1:]))
    return (lower_bound * logits.sigmoid()).exp()


def convolved(window: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the SiLU of a depthwise causal convolution, as [tokens, channels] in float32.

    `window` is [channels, width - 1 + tokens], and `weight` is [channels, width].
    """
    sums = (window.float().unfold(1, weight.shape[1], 1) * weight[:, None]).sum(-1).T
    return functional.silu(sums if bias is None else sums + bias)


def _gdn_prefill_conv(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    key_heads: int,
    head_size: int,
    output_g_exp: bool,
    beta_scale: float,
    null_block_id: int,
) -> None:
    """Convolve each sequence, update its convolution state, and write GDN's five inputs.

    A sequence in the null block is skipped, and its rows of the outputs are not written.
    """
    history = weight.shape[1] - 1
    for sequence, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        slot, rows = int(cache_indices[sequence]), slice(start, end)
        if start == end or slot == null_block_id >= 0:
            continue
        state = state_at(conv_states, slot)[:, :history]
        past = state if has_initial_state[sequence] else torch.zeros_like(state)
        window = torch.cat([past, x[rows].T], 1)
        state.copy_(window[:, -history:])
        heads = convolved(window, weight).unflatten(1, (-1, head_size))
        q[rows], k[rows] = l2_normalised(heads[:, : 2 * key_heads]).chunk(2, 1)
        v[rows] = heads[:, 2 * key_heads :]
        log_decay = -a_log.exp() * functional.softplus(a[rows].float() + dt_bias)
        g[rows] = log_decay.exp() if output_g_exp else log_decay
        beta[rows] = beta_scale * b[rows].float().sigmoid()


def _gdn_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    num_accepted_tokens: Tensor,
    cache: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    scale: float,
    norm_eps: float = 1e-5,
    activation: str = "silu",
    enable_pdl: bool = False,
) -> None:
    """Run GDN's speculative decode step and its gated norm, and store the state after each token.

    A request resumes from the slot of its last accepted token. Slot 0 is vLLM's null block: a
    request that would resume from it gets zeros, and no state is stored there.
    """
    heads = mixed_qkv.unflatten(1, (-1, cache.shape[-1]))
    q, k = l2_normalised(heads[:, : -cache.shape[1]]).chunk(2, 1)
    decay = (-a_log.exp() * functional.softplus(a.float() + dt_bias)).exp()
    inputs = (q * scale, k, heads[:, -cache.shape[1] :], decay[..., None], b.float().sigmoid())
    gate = (functional.silu if activation == "silu" else torch.sigmoid)(output_gate.float())
    for request, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        slots, accepted = state_indices[request].tolist(), int(num_accepted_tokens[request])
        source = slots[accepted - 1] if 0 < accepted <= len(slots) else 0
        if source <= 0 or not 0 < end - start <= len(slots):
            out[start:end] = 0
            continue
        state = state_at(cache, source).to(torch.float32, copy=True)
        steps = delta_rule_steps(state, *(each[start:end] for each in inputs))
        for token, (result, slot) in enumerate(zip(steps, slots, strict=False), start):
            out[token] = normalised(result.to(out.dtype), norm_weight, norm_eps) * gate[token]
            if slot > 0:
                state_at(cache, slot).copy_(state)


def _kda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    out: Tensor,
    workspace: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float,
    cu_seqlens: Tensor,
    initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> None:
    """Run FlashKDA's prefill. A checkpoint is a sequence's state after `offset` of its tokens."""
    decay = bounded_decay(g[0], a_log, dt_bias, lower_bound)
    rate = beta[0].float().sigmoid()
    inputs = (l2_normalised(q[0]) * scale, l2_normalised(k[0]), v[0], decay, rate)
    for sequence, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*v.shape[2:], k.shape[3], dtype=torch.float32)
        if initial_state is not None:
            state.copy_(initial_state[sequence])
        offset = 0 if checkpoint_offsets is None else int(checkpoint_offsets[sequence])
        steps = delta_rule_steps(state, *(each[start:end] for each in inputs))
        for done, result in enumerate(steps, 1):
            out[0, start + done - 1] = result
            if checkpoint_state is not None and done == offset:
                checkpoint_state[sequence] = state
        if final_state is not None:
            final_state[sequence] = state


@binding("_flashkda_C::get_workspace_size")
def _kda_workspace_size(tokens: int, heads: int, sequences: int = 1) -> int:
    """Return a small size in bytes, because the CPU implementation needs no workspace."""
    return 256


for _name, _kernel in (
    ("_C::gdn_prefill_conv", _gdn_prefill_conv),
    ("_C::fused_gdn_decode_post_conv_mtp", _gdn_decode),
    ("_flashkda_C::fwd", _kda_prefill),
):
    binding(_name)(functools.partial(launch_on_host, _kernel, costly=True))
