"""Compare the recurrent kernels of an H100 and a B200 with Triton kernels and plain torch."""

import flashinfer
import pytest
import torch
from flashinfer.gdn_prefill import chunk_gated_delta_rule
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.model_executor.layers.mamba.ops.gdn_prefill_conv import gdn_prefill_conv
from vllm.third_party.flash_linear_attention.ops.fused_gdn_decode_post_conv_mtp import (
    fused_gdn_decode_post_conv_mtp_triton,
)

SIZE = 64


def close(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected.cpu().float(), **ROUNDING)


def unit(x):
    return functional.normalize(x.float(), dim=-1)


def recurrence(state, q, k, v, decay, beta):
    """Return one head's outputs and its state after each token, from the rule's matrix form."""
    state, q, k, v, decay, beta = (each.cpu().float() for each in (state, q, k, v, decay, beta))
    states = []
    with torch.device("cpu"):
        for key, value, factor, rate in zip(k, v, decay, beta, strict=True):
            erase = torch.eye(SIZE) - rate * key.outer(key)
            states.append(state := (state * factor) @ erase + rate * value.outer(key))
    return (torch.stack(states) @ q[..., None])[..., 0] * SIZE**-0.5, states


def test_gdn_prefill_writes_only_the_states_and_checkpoints_that_it_is_given(run):
    q, k, v = unit(noise(70, 1, SIZE)), unit(noise(70, 1, SIZE)), noise(70, 2, SIZE)
    decay, beta = torch.rand(2, 70, 2)
    cache, checkpoints = torch.randn(4, 2, SIZE, SIZE), torch.zeros(2, 2, SIZE, SIZE)
    before = cache.clone()
    batch = {
        "cu_seqlens": int32s(0, 4, 70, 70),
        "state_indices": int32s(-1, 1, 0),
        "output_state_indices": int32s(3, 1, 0),
        "checkpoint_cu_starts": int32s(0, 0, 1),
        "checkpoint_state_indices": int32s(1),
    }
    states = {"initial_state": cache, "output_state": cache, "state_checkpoints": checkpoints}
    options = {"output_final_state": True, "checkpoint_every_n_tokens": 64} | batch | states
    out, _ = run(lambda: chunk_gated_delta_rule(q, k, v, decay, beta, **options), v, cache)
    for rows, start, slot in ((slice(4), before[0] * 0, 3), (slice(4, 70), before[1], 1)):
        inputs = (q[rows, 0], k[rows, 0], v[rows, 1], decay[rows, 1], beta[rows, 1])
        expected, history = recurrence(start[1], *inputs)
        close(out[rows, 1], expected)
        close(cache[slot, 1], history[-1])
    close(checkpoints[1, 1], history[63])
    assert torch.equal(cache[::2], before[::2])
    assert not checkpoints[0].any()


def test_gdn_convolution_matches_conv1d_and_skips_the_null_block(run):
    x, weight, states = noise(8, 4 * SIZE), noise(4 * SIZE, 4), noise(3, 4 * SIZE, 4)
    (a, b), (a_log, bias), before = noise(2, 8, 2), torch.randn(2, 2), states.clone()
    batch = (int32s(0, 2, 7, 8), int32s(2, 1, 0), torch.tensor([True, False, True]))
    q, _, v, g, beta = run(
        lambda: gdn_prefill_conv(x, weight, states, *batch, a, b, a_log, bias, 1, SIZE), x, states
    )
    for rows, past, slot in ((slice(2), before[2], 2), (slice(2, 7), before[1] * 0, 1)):
        window = torch.cat([past[:, :3], x[rows].T], 1).float()
        sums = functional.conv1d(window, weight[:, None].float(), groups=4 * SIZE)
        heads = functional.silu(sums).T.unflatten(1, (4, SIZE))
        close(q[rows], unit(heads[:, :1]))
        close(v[rows], heads[:, 2:])
        close(states[slot], torch.cat([window[:, -3:], before[slot, :, 3:]], 1))
    close(g[:7], -a_log.exp() * functional.softplus(a[:7] + bias))
    close(beta[:7], b[:7].sigmoid())
    assert torch.equal(states[0], before[0])


def test_gdn_decode_matches_vllms_triton_port(run):
    x, (a, b), (a_log, bias) = noise(4, 4 * SIZE), noise(2, 4, 2), torch.randn(2, 2)
    batch = (int32s(1, 2, 3, 4, 0, 0).view(3, 2), int32s(0, 2, 3, 4), int32s(2, 1, 1))
    cache, gate, weight = torch.randn(5, 2, SIZE, SIZE), noise(4, 2, SIZE), noise(SIZE)

    def decode(kernel, cache):
        out = torch.empty_like(gate)
        return kernel(x, a, b, a_log, bias, *batch, cache, gate, weight, out, 0.1, 1e-5, "silu")

    expected = decode(fused_gdn_decode_post_conv_mtp_triton, expected_cache := cache.clone())
    close(run(lambda: decode(ops.fused_gdn_decode_post_conv_mtp, cache), x, cache), expected)
    close(cache, expected_cache)


def kda_gates(tokens):
    """Return KDA's raw gate, raw beta, A_log and dt_bias for one head, and the decay factors."""
    gate, a_log, bias = noise(1, tokens, 1, SIZE), torch.randn(1), torch.randn(1, SIZE)
    decay = torch.exp(-2 * torch.sigmoid(a_log.exp() * (gate[0, :, 0] + bias)))
    return gate, noise(1, tokens, 1), a_log, bias, decay


def test_flashkda_writes_final_states_and_checkpoints(run):
    (q, k, v), (gate, beta, a_log, bias, decay) = noise(3, 1, 7, 1, SIZE), kda_gates(7)
    initial, (final, checkpoints) = torch.randn(2, 1, SIZE, SIZE), torch.zeros(2, 2, 1, SIZE, SIZE)
    out, workspace = torch.empty_like(v), noise(torch.ops._flashkda_C.get_workspace_size(7, 1, 2))
    inputs = (q, k, v, gate, beta, SIZE**-0.5, out, workspace, a_log, bias, -2.0, int32s(0, 2, 7))
    states = (initial, final, checkpoints, int32s(0, 3))
    run(lambda: torch.ops._flashkda_C.fwd(*inputs, *states), v)
    heads = (unit(q[0, 2:, 0]), unit(k[0, 2:, 0]), v[0, 2:, 0])
    expected, history = recurrence(initial[1, 0], *heads, decay[2:], beta[0, 2:, 0].sigmoid())
    close(out[0, 2:, 0], expected)
    close(final[1, 0], history[-1])
    close(checkpoints[:, 0], torch.stack([history[2] * 0, history[2]]))


@pytest.mark.parametrize("tokens", [1, 2], ids=["vllm", "flashinfer"])
def test_fused_kda_decode_matches_the_separate_steps(run, tokens):
    x, weight = noise(tokens, 3 * SIZE), torch.randn(3 * SIZE, 4)
    gate, beta, a_log, bias, decay = kda_gates(tokens)
    conv, cache = noise(3, tokens + 2, 3 * SIZE).mT, torch.randn(3, 1, SIZE, SIZE)
    slots, starts, accepted = int32s(1, 2)[:tokens], int32s(0, tokens), int32s(tokens)
    output_gate, norm = noise(tokens, 1, SIZE), torch.rand(SIZE)
    batch = {"num_accepted_tokens": accepted, "query_start_loc": starts}
    expected_conv = conv.clone()
    options = batch | {"conv_state_indices": slots[:1], "max_query_len": tokens}
    mixed = causal_conv1d_update(x.clone(), expected_conv, weight, None, "silu", **options)
    q, k, v = mixed.chunk(3, 1)
    rate = beta.view(-1).sigmoid()
    expected, history = recurrence(cache[tokens, 0], unit(q), unit(k), v, decay, rate)
    taps, gates = weight.view(3, SIZE, 4).mT.contiguous(), (gate, beta, a_log, bias.view(-1))

    def decode():
        if tokens == 1:
            return ops.fused_kda_decode(
                x, taps, None, conv, *gates, slots, cache, None, -2.0, output_gate, norm
            )
        return flashinfer.packed_fused_kda_decode(
            x, taps, conv, *gates, slots[None], cache, output_gate, norm, -2.0, **batch
        )

    normed = functional.rms_norm(expected.cuda(), (SIZE,), norm, 1e-5)
    close(run(decode, x, cache)[0, :, 0], normed * output_gate[:, 0].sigmoid())
    close(cache[1 : tokens + 1, 0], torch.stack(history))
    assert torch.equal(conv, expected_conv)
