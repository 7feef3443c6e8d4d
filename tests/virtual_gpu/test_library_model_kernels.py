"""Compare FlashInfer's norms and sampling, and single models' kernels, with other computations."""

import flashinfer
import pytest
import torch
from flashinfer import norm
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.utils import import_utils
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample, flashinfer_sampler_supported

from ehs_repro.virtual_gpu.cuda.launches import as_kernel
from ehs_repro.virtual_gpu.kernels import block_sparse
from ehs_repro.virtual_gpu.paths_taken import code_paths


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), **ROUNDING)


def rms(x):
    return functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_fused_norm_overwrites_both_inputs_and_the_plain_one_neither(run, prefix, offset):
    x, residual, weight = noise(3, 64), noise(3, 64), noise(64)
    before, total, gain = x.clone(), x.float() + residual, weight.float() + offset
    close(run(lambda: getattr(norm, f"{prefix}rmsnorm")(x, weight), x), rms(before) * gain)
    run(lambda: getattr(norm, f"{prefix}fused_add_rmsnorm")(x, residual, weight), x, residual)
    close(residual, total)
    close(x, rms(total) * gain)


def test_gated_residual_norms_leave_the_residual_intact(run):
    branch, (first, second) = noise(3, 64), noise(2, 64)
    residual, (alpha, beta) = torch.randn(3, 64), torch.randn(2, 64)
    before, expected = residual.clone(), alpha * residual + beta * rms(branch * (first.float() + 1))
    arguments, options = (alpha, beta), {"post_weight": first, "post_gain_center": 1.0}
    stream, out = run(
        lambda: norm.gated_residual_next_rmsnorm(branch, residual, second, *arguments, **options),
        branch,
    )
    close(stream, expected)
    close(out, rms(expected) * second)
    close(norm.gated_residual_rmsnorm(branch, residual, first, *arguments, 1e-6, 1.0), expected)
    assert torch.equal(residual, before)


def test_rotary_embedding_matches_vllms_in_place(run):
    positions, table, qk = torch.tensor([2, 0, 1]), torch.rand(3, 32), noise(3, 192)
    expected = qk.clone()
    ops.rotary_embedding(positions, *expected.split(128, 1), 64, table, False)
    rotate = flashinfer.rope.apply_rope_with_cos_sin_cache_inplace
    run(lambda: rotate(positions, *qk.split(128, 1), 64, table, False), qk)
    close(qk, expected)


def test_bf16_matmul_adds_its_bias(run):
    x, weight, bias = noise(3, 16), noise(8, 16), noise(8)
    close(run(lambda: flashinfer.mm_bf16(x, weight.T, bias), x), functional.linear(x, weight, bias))


@pytest.mark.parametrize(
    ("k", "p", "expected"),
    [
        (2, None, [0, 4 / 7, 0, 3 / 7]),
        (None, 0.8, [0, 4 / 9, 2 / 9, 3 / 9]),
        (2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_sampling_has_the_filtered_distribution(k, p, expected):
    assert flashinfer_sampler_supported()
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(4000, 1)
    limits = (each and torch.full((4000,), each) for each in (k, p))
    shares = flashinfer_sample(logits, *limits).bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx(expected, rel=0.1, abs=0)


def test_muse_spark_prepares_heads_in_place_and_skips_padding(run):
    qkv, table, cache = noise(2, 4 * 64), torch.rand(2, 64), noise(2, 1, 4, 128)
    positions, slots = torch.tensor([1, 0]), torch.tensor([5, -1])
    expected, expected_cache = qkv.clone(), cache.clone()
    expected[:, :128] = rms(qkv[:, :128].view(2, 2, 64)).flatten(1)
    ops.rotary_embedding(positions, expected[:, :64], expected[:, 64:128], 64, table, False)
    expected_cache[1, 0, 1] = expected[0, 64:192]
    arguments = (qkv, positions, 1, 1, 64, 1e-6, table, 64, slots, cache, 4)
    run(lambda: ops.fused_muse_spark_qknorm_rope_kv_insert(*arguments), qkv)
    close(qkv, expected)
    close(cache, expected_cache)


def test_block_sparse_attention_sees_only_the_best_pages_and_the_last(run):
    q, cache, pages = noise(2, 1, 16), noise(5, 1, 4, 16), int32s(3, 0, 4, 1)
    keys = cache[pages, 0].flatten(0, 1)[:15].float()
    logits = q[:, 0].float() @ keys.T
    logits[0, 14] = -torch.inf
    page_scores = functional.pad(logits, (0, 1), value=-torch.inf).view(2, 4, 4).amax(-1)
    best = page_scores[:, :3].argmax(1, keepdim=True)
    page_of_key = torch.arange(15) // 4
    seen = logits.masked_fill((page_of_key != best) & (page_of_key != 3), -torch.inf)

    (scores, decoded), chosen = torch.zeros(2, 2, 1, 4), int32s(0).repeat(2, 1, 2)
    starts, lengths, counts = int32s(0, 2), int32s(15), int32s(4, 4)
    host = (int32s(2).cpu(), lengths.cpu())
    plan = block_sparse.plan_scores(*host, 1, qo_offset=host[1] - host[0], causal=True)
    scoring = {"sm_scale": 1.0, "output_maxscore": True, "output_o": False, "max_score": scores}
    batch = {"cu_seqlens_q": starts, "page_table": pages[None], "seqused_k": lengths}
    batch |= dict.fromkeys(("cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "schedule"))
    batch |= {"blk_kv": 4, "causal": True, "softmax_scale": 0.25, "out": torch.empty_like(q)}

    def attend():
        out = decoded.transpose(0, 1)
        block_sparse.decode_scores(q, cache[:, 0], pages[None], lengths, score_out=out)
        block_sparse.prefill_scores(q, cache, cache, plan, kv_indices=pages, **scoring)
        block_sparse.sparse_topk_select(scores, 2, counts, chosen, 0, 1, "THK")
        index = block_sparse.build_k2q_csr(chosen.transpose(0, 1))
        return as_kernel(block_sparse.sparse_atten_func)(q, cache, cache, *index, 2, **batch)

    close(run(attend, q)[:, 0], (seen * 0.25).softmax(-1) @ keys)
    close(scores[:, 0], page_scores)
    close(decoded, scores)


def test_asking_for_a_hidden_package_records_the_file_that_asked():
    source = compile("answer = has_cutedsl()", "/site/vllm/models/new.py", "exec")
    exec(source, scope := {"__name__": "vllm.models.new", "has_cutedsl": import_utils.has_cutedsl})
    assert scope["answer"] is False
    assert "the CuTe DSL kernels that vllm/models/new.py looks for" in code_paths.not_exercised


def test_matmul_for_small_batches_takes_a_transposed_weight(run):
    x, weight, out = noise(3, 128), noise(16, 128), noise(3, 16)
    run(lambda: ops.dsv3_fused_a_gemm(out, x, weight.T), x)
    close(out, functional.linear(x, weight))
