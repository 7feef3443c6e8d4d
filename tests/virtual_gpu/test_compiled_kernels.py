"""Compare the CPU implementations of vLLM's compiled kernels with its native or Triton code.

Tests that take the `run` fixture run both eagerly and in a CUDA graph. The tests are written to
pass on a real GPU too.
"""

import itertools

import pytest
import torch
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from torch.testing import assert_close
from vllm import _custom_ops as ops
from vllm import ir
from vllm.model_executor.layers import activation, vocab_parallel_embedding
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.vllm_flash_attn import flash_attn_varlen_func


@pytest.mark.parametrize("shape", [(5, 64), (3, 2, 32)])
def test_rms_norm(run, shape):
    x, weight, out = noise(*shape), noise(shape[-1]), noise(*shape)
    before = x.clone()
    run(lambda: ops.rms_norm(out, x, weight, 1e-2), x)
    assert_close(out, ir.ops.rms_norm.impls["native"].impl_fn(x, weight, 1e-2), **ROUNDING)
    assert torch.equal(x, before)


def test_fused_add_rms_norm_overwrites_both_inputs(run):
    x, residual, weight = noise(5, 64), noise(5, 64), noise(64)
    expected = ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, weight, 1e-2)
    run(lambda: ops.fused_add_rms_norm(x, residual, weight, 1e-2), x, residual)
    assert_close((x, residual), expected, **ROUNDING)


@pytest.mark.parametrize(("neox", "rotary_dim", "has_key"), [(1, 32, 1), (0, 32, 1), (1, 16, 0)])
@pytest.mark.parametrize("in_place", [True, False])
def test_rotary_embedding(run, neox, rotary_dim, has_key, in_place):
    table = RotaryEmbedding(32, rotary_dim, 100, 50.0, bool(neox), torch.bfloat16).cos_sin_cache
    positions, fused = torch.tensor([0, 7, 99]), noise(3, 7 * 32)
    query, key, value = fused.split([128, 64, 32], dim=1)
    key, before = key if has_key else None, fused.clone()
    expected = RotaryEmbedding.forward_static(
        positions, query, key, 32, rotary_dim, table, bool(neox)
    )
    settings = (32, table, bool(neox))
    if in_place:
        run(lambda: ops.rotary_embedding(positions, query, key, *settings), fused, positions)
        assert_close((query, key), expected, **ROUNDING)
        assert torch.equal(value, before[:, -32:])
    else:
        outs = (noise(3, 128), noise(3, 64) if has_key else None)
        run(
            lambda: torch.ops._C.rotary_embedding_out(positions, query, key, *outs, *settings),
            fused,
        )
        assert_close(outs, expected, **ROUNDING)
        assert torch.equal(fused, before)


@pytest.mark.parametrize(
    ("name", "layer", "settings"),
    [
        ("silu_and_mul", lambda: activation.SiluAndMul(), ()),
        ("silu_and_mul_with_clamp", lambda: activation.SiluAndMulWithClamp(1.5), (1.5,)),
        ("mul_and_silu", lambda: activation.MulAndSilu(), ()),
        ("gelu_and_mul", lambda: activation.GeluAndMul("none"), ()),
        ("gelu_tanh_and_mul", lambda: activation.GeluAndMul("tanh"), ()),
        ("fatrelu_and_mul", lambda: activation.FatreluAndMul(0.5), (0.5,)),
        ("swigluoai_and_mul", lambda: activation.SwigluOAIAndMul(1.2, 2.0), (1.2, 2.0)),
        ("swigluoai_and_mul", lambda: activation.SwigluOAIAndMul(), ()),
        ("gelu_new", lambda: activation.NewGELU(), ()),
        ("gelu_fast", lambda: activation.FastGELU(), ()),
        ("gelu_quick", lambda: activation.QuickGELU(), ()),
        ("relu_squared", lambda: activation.ReLUSquaredActivation(), ()),
    ],
)
def test_activation(run, name, layer, settings):
    x = 4 * torch.randn(5, 64)
    expected = layer().forward_native(x)
    out = torch.empty_like(expected)
    run(lambda: getattr(torch.ops._C, name)(out, x, *settings), x)
    assert_close(out, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("heads_first", [False, True])
def test_reshape_and_cache_flash_skips_padding_and_rows_without_a_slot(run, heads_first):
    key, value, slots, one = (
        noise(7, 2, 16),
        noise(7, 2, 16),
        torch.tensor([5, -1, 47, 16]),
        torch.ones(1),
    )
    caches = noise(2, 3, 2, 16, 16).transpose(2, 3) if heads_first else noise(2, 3, 16, 2, 16)
    expected = caches.contiguous().clone()
    triton_reshape_and_cache_flash(key, value, *expected, slots, "auto", one, one)
    run(
        lambda: ops.reshape_and_cache_flash(key, value, *caches, slots, "auto", one, one),
        slots,
        key,
    )
    assert torch.equal(caches, expected)
    assert torch.equal(caches[0, 2, 15], key[2])


@pytest.mark.parametrize("scales", [[0.5], [0.001, 2.0]])
@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_reshape_and_cache_flash_scales_and_saturates_fp8(run, name, scales):
    dtype = torch.float8_e5m2 if name == "fp8_e5m2" else torch.float8_e4m3fn
    key, slots, scale = noise(3, 2, 16) * 100, torch.tensor([17, -1, 0]), torch.tensor(scales)
    caches = torch.zeros(2, 2, 16, 2, 16, dtype=torch.uint8)
    run(
        lambda: ops.reshape_and_cache_flash(key, -key, *caches, slots, name, scale, scale),
        key,
        slots,
    )
    stored, fp8_max = caches.view(dtype).float().flatten(1, 2), torch.finfo(dtype).max
    expected = (key.float() / scale[:, None]).clamp(-fp8_max, fp8_max)[[0, 2]]
    assert_close(stored[:, [17, 0]], torch.stack([expected, -expected]), rtol=0.13, atol=0.01)
    assert stored.flatten(2).any(2).sum() == 4


def test_reshape_and_cache(run):
    key, value, slots, one = (
        noise(3, 2, 16),
        noise(3, 2, 16),
        torch.tensor([17, -1, 3]),
        torch.ones(1),
    )
    keys, values = noise(2, 2, 2, 16, 8), noise(2, 2, 16, 16)
    expected = keys.clone(), values.clone()
    for row, (block, offset) in ((0, (1, 1)), (2, (0, 3))):
        expected[0][block, :, :, offset] = key[row].view(2, 2, 8)
        expected[1][block, :, :, offset] = value[row]
    run(lambda: ops.reshape_and_cache(key, value, keys, values, slots, "auto", one, one), slots)
    assert_close((keys, values), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("shape", "group"), [((1,), None), ((8,), (-1, 1)), ((2, 4), (2, 2))])
def test_static_fp8_quantisation(run, shape, group):
    x, scale = noise(4, 8) * 300, torch.rand(shape) + 0.5
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    run(lambda: torch.ops._C.static_scaled_fp8_quant(out, x, scale, group), x)
    by_element = torch.kron(scale, torch.ones(2, 2)) if group == (2, 2) else scale
    assert_close(out.float(), (x / by_element).clamp(-448, 448), rtol=0.07, atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_size": (7, 0)},
        {"softcap": 2.0},
        {"alibi_slopes": [0.5, 0.25, 0.1, 0.05]},
        {"window_size": (20, 0), "softcap": 1.0},
    ],
    ids=str,
)
def test_paged_grouped_attention(run, options):
    options = {"window_size": (-1, -1), "softcap": 0.0} | options
    if "alibi_slopes" in options:
        options["alibi_slopes"] = torch.tensor(options["alibi_slopes"])
    # A prefill, a decode, a chunk, and a sequence of padding. The last two rows are padding too.
    starts, counts = int32s(0, 18, 19, 24, 24), int32s(18, 33, 40, 0)
    table = (torch.randperm(12).view(4, 3) + 1).int()
    q, k, v = noise(26, 4, 32), noise(13, 16, 2, 32), noise(13, 16, 2, 32)
    common = {"cu_seqlens_q": starts, "seqused_k": counts, "block_table": table, "causal": True}
    common |= {"max_seqlen_q": 18, "max_seqlen_k": 40, "softmax_scale": 0.3} | options
    out = noise(26, 4, 32)
    expected, unscaled = out.clone(), dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    unified_attention(q, k, v, expected, **common, **unscaled)
    k[0] = k[table[0, 1], 2:] = v[table[0, 1], 2:] = torch.nan  # Slots that hold no token.
    run(lambda: flash_attn_varlen_func(q, k, v, out=out, **common), q, starts, counts, table)
    assert_close(out, expected, **ROUNDING)


@pytest.mark.parametrize("causal", [True, False])
def test_unpaged_attention(run, causal):
    q, k, v, starts = noise(600, 2, 16), noise(600, 2, 16), noise(600, 2, 16), int32s(0, 9, 600)
    out, lse = run(
        lambda: flash_attn_varlen_func(
            q, k, v, 591, starts, 591, starts, causal=causal, return_softmax_lse=True
        ),
        *(q, starts),
    )
    for rows in itertools.starmap(slice, ((0, 9), (9, 600))):
        heads = [x[rows].float().transpose(0, 1) for x in (q, k, v)]
        expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)
        assert_close(out[rows].float().transpose(0, 1), expected, **ROUNDING)
        last = (heads[0][:, -1:] @ heads[1].mT / 4).logsumexp(-1)
        assert_close(lse[:, rows][:, -1:], last, **ROUNDING)


def test_merge_attn_states(run):
    parts, lse = noise(2, 5, 2, 16), torch.randn(2, 2, 5)
    lse[0, :, 1], parts[0, 1] = torch.inf, 0
    given = (parts[0], lse[0], parts[1], lse[1])
    got, expected = ((noise(5, 2, 16), torch.randn(2, 5)) for _ in range(2))
    merge_attn_states(expected[0], *given, expected[1])
    run(lambda: ops.merge_attn_states(got[0], *given, got[1]), parts, lse)
    assert_close(got, expected, **ROUNDING)


def test_vocab_parallel_embedding(run):
    ids, weight, shard = (
        torch.tensor([0, 8, 13, 14, 100, 101, 102]),
        noise(10, 16),
        (8, 14, 2, 100, 102),
    )
    rows, is_outside_shard = vocab_parallel_embedding.get_masked_input_and_mask(ids, *shard)
    out = noise(7, 16)
    run(lambda: torch.ops._C.vocab_parallel_embedding(out, ids, weight, *shard), ids)
    assert torch.equal(out, weight[rows] * ~is_outside_shard[:, None])


def test_repetition_penalties(run):
    logits, seen, penalties = torch.randn(3, 20), torch.rand(2, 3, 20) < 0.3, torch.rand(3) + 1
    expected = logits.clone()
    ops.apply_repetition_penalties_torch(expected, *seen, penalties)
    run(lambda: torch.ops._C.apply_repetition_penalties_(logits, *seen, penalties), logits)
    assert_close(logits, expected)


def test_cuda_view_shares_pinned_memory_and_copies_pageable_memory(run):
    pinned, pageable = torch.ones(2, device="cpu", pin_memory=True), torch.ones(2, device="cpu")
    shared, copied = map(torch.ops._C.get_cuda_view_from_cpu_tensor, (pinned, pageable))
    pinned += 1
    pageable += 1
    assert run(lambda: shared * 10 + copied, pinned).tolist() == [21, 21]


def test_weak_ref_tensor_keeps_the_address_but_not_the_allocation():
    x, pool = torch.ones(1 << 20), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(first := torch.cuda.CUDAGraph(), pool=pool):
        weak = torch.ops._C.weak_ref_tensor(x * 2)
    with torch.cuda.graph(second := torch.cuda.CUDAGraph(), pool=pool):
        strong = x * 3
    assert weak.data_ptr() == strong.data_ptr()
    for graph, value in ((first, 2), (second, 3)):
        graph.replay()
        assert weak[0] == value


def test_causal_conv1d():
    x, weight, states = torch.randn(13, 8).T, torch.randn(8, 4), torch.zeros(3, 3, 8).mT
    fresh = torch.tensor([False, False])
    out = causal_conv1d_fn(x, weight, None, states, int32s(0, 3, 13), int32s(2, 1), fresh, None)
    for rows, block in ((slice(0, 3), 2), (slice(3, 13), 1)):
        expected = torch.conv1d(x[:, rows], weight[:, None], padding=3, groups=8)[:, :-3]
        assert_close(out[:, rows], expected)
        assert_close(states[block], x[:, rows][:, -3:])


def test_kernel_rejects_a_host_tensor():
    with pytest.raises(RuntimeError):
        ops.rms_norm(noise(1, 8), noise(1, 8), noise(8).cpu(), 1e-2)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_moe_topk_routing(run, score, renormalize):
    logits, bias = torch.randn(6, 8), torch.randn(8) / 10
    weights, experts, sources = torch.empty(6, 2), *torch.empty(2, 6, 2, dtype=torch.int32)
    choose = getattr(torch.ops._moe_C, f"topk_{score}")
    more = (1.0, None) if score == "sigmoid" else (None,)
    run(lambda: choose(weights, experts, sources, logits, renormalize, bias, *more), logits)
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    best = (scores + bias).topk(2).indices
    picked = scores.gather(1, best)
    assert torch.equal(experts.long(), best)
    assert_close(weights, picked / (picked.sum(1, keepdim=True) if renormalize else 1))


def test_fused_experts_runs_vllms_triton_kernel(run):
    from vllm.model_executor.layers.fused_moe import fused_experts

    x, up, down = noise(5, 32), noise(4, 64, 32) / 6, noise(4, 32, 32) / 6
    weights, chosen = torch.rand(5, 2), torch.rand(5, 4).topk(2).indices.int()
    out = run(lambda: fused_experts(x, up, down, weights, chosen), x, chosen)
    gate, value = torch.einsum("th,tkoh->tko", x.float(), up[chosen.long()].float()).chunk(2, -1)
    parts = torch.einsum(
        "tki,tkhi->tkh", torch.nn.functional.silu(gate) * value, down[chosen.long()].float()
    )
    assert_close(out.float(), (parts * weights[..., None]).sum(1), **ROUNDING)


def test_mla_cache_write_and_gather(run):
    latents, rotary, cache = noise(4, 512), noise(4, 64), noise(3, 16, 576)
    slots, before, out = torch.tensor([32, -1, 33, 16]), cache.clone(), noise(3, 576)
    table, bounds, one = int32s(2, 1)[:, None], int32s(0, 2, 3), torch.ones(1)

    def write_and_gather():
        ops.concat_and_cache_mla(latents, rotary, cache, slots, "auto", one)
        ops.cp_gather_cache(cache, out, table, bounds, 2)

    run(write_and_gather, slots, latents)
    assert torch.equal(out, torch.cat([latents, rotary], dim=1)[[0, 2, 3]])
    assert (cache != before).any(2).sum() == 3


def test_top_k_per_row_prefill(run):
    logits, starts, ends = torch.randn(2, 12), int32s(0, 9), int32s(9, 11)
    out = torch.empty(2, 4, dtype=torch.int32)
    run(
        lambda: torch.ops._C.top_k_per_row_prefill(logits, starts, ends, out, 2, 12, 1, 4),
        logits,
        ends,
    )
    assert set(out[0].tolist()) == set(logits[0, :9].topk(4).indices.tolist())
    assert sorted(out[1].tolist()) == [-1, -1, 0, 1]


def test_sparse_attention_sees_only_the_chosen_keys(run):
    q, keys = noise(2, 64, 576) / 8, noise(200, 1, 576)
    chosen = torch.stack([torch.randperm(200)[:128] for _ in q]).int()[:, None]
    chosen[1, 0, 5:] = -1
    attend = torch.ops._flashmla_C.sparse_prefill_fwd
    out = run(lambda: attend(q, keys, chosen, 0.3, 512, None, None, None), q, chosen)[0]
    for row, count in enumerate((128, 5)):
        chosen_keys = keys[chosen[row, 0, :count].long(), 0].float()
        assert_close(
            out[row].float(),
            (q[row].float() @ chosen_keys.T * 0.3).softmax(1) @ chosen_keys[:, :512],
            **ROUNDING,
        )


def _decode(q, starts, longest=1, version=2, block=16, **options):
    """Run paged FlashAttention over sequences of 20 keys each. `longest` is max_seqlen_q."""
    batch, head = len(starts) - 1, q.shape[2]
    torch.manual_seed(1)
    k, v = noise(2, 2 * batch, block, 2, head)
    table = torch.arange(2 * batch, dtype=torch.int32).view(batch, 2)
    common = {"cu_seqlens_q": starts, "seqused_k": int32s(*[20] * batch), "block_table": table}
    common |= {"max_seqlen_q": longest, "max_seqlen_k": 20, "causal": True} | options
    return flash_attn_varlen_func(q, k, v, fa_version=version, **common)


def test_max_seqlen_q_of_one_disables_the_causal_mask():
    q = noise(1, 2, 32).repeat(3, 1, 1)
    masked, unmasked = _decode(q, int32s(0, 3), longest=3), _decode(q, int32s(0, 3), longest=1)
    assert_close(unmasked, masked[-1:].expand(3, -1, -1), **ROUNDING)
    assert not torch.allclose(unmasked[0], masked[0], atol=1e-3)


def test_grouped_query_decode_writes_its_padding_rows():
    q, out = noise(2, 4, 32), torch.full((2, 4, 32), 9, dtype=torch.bfloat16)
    _decode(q, int32s(0, 1, 1), out=out)
    assert_close(out, _decode(q, int32s(0, 1, 2)), **ROUNDING)


def test_rows_beyond_the_tiles_for_max_seqlen_q_are_not_written():
    out = torch.full((70, 2, 32), 9, dtype=torch.bfloat16)
    _decode(noise(70, 2, 32), int32s(0, 70), longest=2, out=out, causal=False)
    assert (out == 9).all(2).all(1).nonzero().flatten().tolist() == [*range(64, 70)]


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (32, {"block": 24}),
        (36, {}),
        (264, {}),
        (32, {"seqused_k": [20]}),
        (32, {"block_table": [[0, 1]]}),
        (32, {"block_table": [[0, 1], [0, 1]], "dtype": torch.int32}),
    ],
    ids=["block", "odd-head", "large-head", "wide-counts", "wide-table", "table-rows"],
)
def test_attention_rejects_unsupported_arguments(head, options):
    dtype = options.get("dtype", torch.int64)
    given = {
        name: torch.tensor(value, dtype=dtype) if isinstance(value, list) else value
        for name, value in options.items()
        if name != "dtype"
    }
    with pytest.raises(RuntimeError):
        _decode(noise(1, 2, head), int32s(0, 1), **given)


def test_triton_top_p_with_barriers_matches_pytorch():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    logits, top_p = torch.randn(2, 20_000), torch.tensor([0.9, 0.5])
    kept = apply_top_k_top_p_triton(logits.clone(), None, top_p).isfinite().sum(1)
    expected = apply_top_k_top_p_pytorch(logits, None, top_p).isfinite().sum(1)
    assert_close(kept, expected, atol=2, rtol=0)
