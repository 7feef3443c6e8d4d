"""Compares DeepGEMM, the fp8 kernels and the sparse-attention kernels with plain torch or vLLM."""

import pytest
import torch
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from torch.testing import assert_close
from vllm import _custom_ops as ops
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.model_executor.layers.indexer_topk import deep_select_topk
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.models.deepseek_v41.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v41.nvidia.ops import mega_mhc, mhc
from vllm.utils import deep_gemm, flashinfer
from vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm90 import _SM90State

from ehs_repro.virtual_gpu.errors import CudaError, NoStandInError

FP8 = torch.float8_e4m3fn


def block_scaled(*shape):
    """Return fp8 weights, a power-of-two scale for each block of 128, and the weights' values."""
    weights = noise(*shape).to(FP8)
    scales = torch.randint(-6, -2, (*shape[:-2], shape[-2] // 128, shape[-1] // 128)).exp2()
    factors = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
    return weights, scales, weights.float() * factors


def packed(scales, weights):
    rows, columns = weights.shape[-2:]
    return deep_gemm.transform_sf_into_required_layout(
        sf=scales, mn=rows, k=columns, recipe=(1, 128, 128), is_sfa=False
    )


def uneven(rows, columns):
    """Return activations whose groups of 128 need different scales."""
    sizes = torch.randint(-3, 3, (rows, columns // 128)).exp2().repeat_interleave(128, 1)
    return (noise(rows, columns) * sizes).bfloat16()


def assert_near(actual, expected, tolerance=0.05):
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


def normed(x, weight):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), 1e-6)


@pytest.mark.parametrize("is_packed", [False, True])
def test_gemm_reads_both_layouts_of_scales(run, is_packed):
    x, (weights, scales, exact) = uneven(5, 640), block_scaled(256, 640)
    scales, out = packed(scales, weights) if is_packed else scales, noise(5, 256)
    quantize = fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm
    quantize = quantize if is_packed else fp8_utils.per_token_group_quant_fp8
    run(lambda: deep_gemm.fp8_gemm_nt(quantize(x, 128), (weights, scales), out), x)
    assert_near(out, x.float() @ exact.T)


def test_packed_scales_are_column_major_exponents_with_the_first_in_the_lowest_byte():
    scales = packed(torch.tensor([[1.0, 2.0, 4.0, 8.0, 0.5]]), torch.empty(6, 640))
    assert scales.stride() == (1, 8)
    assert scales.tolist() == [[0x8281807F - 2**32, 0x7E]] * 6
    with pytest.raises(CudaError, match="powers of two"):
        packed(torch.tensor([[1.5]]), torch.empty(128, 128))


def test_gemm_refuses_scales_of_the_wrong_shape_and_an_addend():
    a, (weights, scales, _) = (noise(2, 256).to(FP8), torch.ones(2, 2)), block_scaled(128, 256)
    with pytest.raises(RuntimeError, match="expects scales of shape"):
        deep_gemm.fp8_gemm_nt(a, (weights, scales.T), noise(2, 128))
    with pytest.raises(NoStandInError, match="argument c"):
        deep_gemm.fp8_gemm_nt(a, (weights, scales), noise(2, 128), c=noise(2, 128))


@pytest.mark.parametrize("is_psum", [False, True])
def test_grouped_gemm_uses_each_rows_expert(run, is_psum):
    x, (weights, scales, exact), out = uneven(64, 128), block_scaled(3, 128, 128), noise(64, 128)
    by_row = int32s(*[0] * 3, *[-1] * 13, *[2] * 20, *[-1] * 28)
    layout, before = int32s(3, 16, 36) if is_psum else by_row, out.clone()

    def work():
        a = fp8_utils.per_token_group_quant_fp8(x, 128)
        with deep_gemm.mk_alignment_scope(16):
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                a, (weights, scales), out, layout, use_psum_layout=is_psum
            )

    run(work, x, layout)
    assert_near(out[:3], x[:3].float() @ exact[0].T)
    assert_near(out[16:36], x[16:36].float() @ exact[2].T)
    assert not out[3:16].equal(before[3:16]), "a tile's padding rows are overwritten"
    assert out[48:].equal(before[48:]) == is_psum


def test_masked_gemm_and_einsum_multiply_each_group_by_its_own_weights(run):
    x, (weights, scales, exact) = noise(2, 4, 128).to(FP8), block_scaled(2, 128, 128)
    ones, masked, summed = torch.ones(2, 4, 1), noise(2, 4, 128).zero_(), noise(4, 2, 128)
    counts = int32s(0, 3)

    def work():
        deep_gemm.fp8_m_grouped_gemm_nt_masked((x, ones), (weights, scales), masked, counts, 4)
        a = x.transpose(0, 1), ones.transpose(0, 1)
        b = weights, packed(scales, weights)
        deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, summed, recipe=(1, 1, 128))

    run(work, x, counts)
    expected = x.float() @ exact.mT
    assert_near(summed.transpose(0, 1), expected, 0.01)
    assert_near(masked[1, :3], expected[1, :3], 0.01)
    assert not masked[0].any()


def test_flashinfers_fp8_matmuls(run):
    x, (weights, scales, exact) = uneven(3, 384), block_scaled(256, 384)
    two, three = torch.tensor(2.0), torch.tensor(3.0)

    def work():
        a, a_scales = fp8_utils.per_token_group_quant_fp8(x, 128, column_major_scales=True)
        return (
            flashinfer.flashinfer_fp8_blockscale_gemm(x, weights, weight_scale=scales),
            flashinfer.flashinfer_gemm_fp8_nt_groupwise(
                a, weights, a_scales, scales.T, backend="trtllm"
            ),
            flashinfer.flashinfer_scaled_fp8_mm(x.to(FP8), weights.T, two, three, x.dtype),
        )

    unquantized, groupwise, per_tensor = run(work, x)
    assert_near(unquantized, x.float() @ exact.T)
    assert_near(groupwise, x.float() @ exact.T)
    assert_near(per_tensor, 6 * x.float() @ weights.float().T)


def test_fused_quantization_overwrites_only_the_residual(run):
    x, weight, scale, scales = noise(3, 64), noise(64), torch.tensor(0.02), torch.empty(3, 1)
    residuals, outs = noise(2, 3, 64), torch.empty(3, 3, 64, dtype=FP8)
    gated, summed, before = torch.empty(3, 32, dtype=FP8), residuals + x, x.clone()

    def work():
        kernels = torch.ops._C
        kernels.rms_norm_static_fp8_quant(outs[0], x, weight, scale, 1e-6)
        kernels.fused_add_rms_norm_static_fp8_quant(outs[1], x, residuals[0], weight, scale, 1e-6)
        kernels.rms_norm_dynamic_per_token_quant(
            outs[2], x, weight, scales, 1e-6, None, residuals[1]
        )
        kernels.silu_and_mul_quant(gated, x, scale)

    run(work, x, residuals)
    assert x.equal(before) and residuals.equal(summed)
    assert_near(outs[0].float() * scale, normed(x, weight), 0.07)
    assert_near(outs[1].float() * scale, normed(summed[0], weight), 0.07)
    assert_near(outs[2].float() * scales, normed(summed[1], weight), 0.07)
    assert_near(gated.float() * scale, (x.sigmoid() * x)[:, :32].float() * x[:, 32:], 0.07)


def test_indexer_scores_and_selects_keys_with_mx_scales(run):
    keys, q, weights = uneven(6, 128), noise(1, 1, 4, 128).to(FP8), torch.rand(1, 4)
    cache, slots = torch.zeros(3, 4, 132, dtype=torch.uint8), torch.tensor([8, 9, 10, 11, 0, 1])
    table, bounds, length = int32s(2, 0)[None], int32s(0, 6), int32s(6)
    gathered, scales = torch.empty(6, 128, dtype=FP8), torch.empty(6, 4, dtype=torch.uint8)
    q_scales = torch.full((1, 1, 4), 0x7E7E7E7E, dtype=torch.int32)

    def work():
        ops.indexer_k_quant_and_cache(keys, cache, slots, 128, "mxfp8")
        ops.cp_gather_indexer_k_quant_cache(cache, gathered, scales, table, bounds)
        kv = gathered, scales.view(torch.int32)[:, 0]
        flat = deep_gemm.fp8_fp4_mqa_logits((q[0], q_scales[0]), kv, weights, bounds[:1], length, 6)
        paged = deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, q_scales), cache[:, :, None], weights, length[None], table, bounds, 8
        )
        return flat, paged, deep_select_topk(paged, 2, end=length)

    flat, paged, chosen = run(work, keys)
    expected = weights @ (q[0, 0].float() / 2 @ keys.float().T).relu()
    assert_near(flat, expected, 0.1)
    assert_close(paged[:, :6], flat)
    assert set(chosen[0].tolist()) == set(flat[0].topk(2).indices.tolist())


def test_mxfp8_keys_are_written_as_triton_writes_them_and_read_back(run):
    q, keys, slots = noise(3, 1, 512) / 8, uneven(3, 512), torch.tensor([5, -1, 2])
    ours, tritons = torch.zeros(2, 2, 4, 528, dtype=torch.uint8)
    positions, chosen = torch.zeros_like(slots), int32s(5, 2, -1).view(1, 1, 3)
    no_rotation = torch.cat([torch.ones(1, 32), torch.zeros(1, 32)], 1)

    def work():
        torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
            q, keys, ours.flatten(1), slots, positions, no_rotation, 1, 1e-6, 4, False, True
        )
        return torch.ops._flashmla_C.sparse_decode_fwd(
            q[:1, None], ours[:, :, None], chosen, *[None] * 7, 512, 0.05, None
        )[0]

    out = run(work, keys)
    quantize_and_insert_k_cache(keys, tritons.flatten(1), slots, block_size=4, bytes_per_token=528)
    assert ours.equal(tritons)
    seen = keys[::2].float()
    assert_near(out[0, 0], (q[0].float() @ seen.T * 0.05).softmax(-1) @ seen)


def test_paged_mla_attends_to_the_keys_of_the_latest_plan(run):
    q, cache = noise(2, 2, 512), noise(8, 1, 512)
    with torch.device("cpu"):
        state = _SM90State(q.device, 2, q.dtype, 4, 3, 512, 0, 0.05, 3, 1, q.new_empty(1))
        for lengths in ([3, 3], [1, 2]):
            state.plan(2, int32s(*lengths), None, None)
    state.pack_indices(int32s(7, -1, -1, 2, 5, -1).view(2, 3))
    out = run(lambda: state.wrapper.run(q, q[..., :0], cache, cache[..., :0]), q)
    for row, slots in enumerate([[7], [2, 5]]):
        seen = cache[slots, 0].float()
        assert_near(out[row], (q[row].float() @ seen.T * 0.05).softmax(-1) @ seen, 0.01)


@pytest.mark.parametrize("is_fused", [False, True])
def test_hyper_connections_match_vllms_torch_implementation(run, is_fused):
    x, streams, weight = noise(3, 64), noise(3, 4, 64), noise(64)
    shares, gains, mix = torch.rand(3, 4), torch.rand(3, 4, 1), torch.rand(3, 4, 4)
    parameters = torch.randn(24, 256) / 16, torch.rand(3), torch.randn(24), 1e-6, 1e-3
    side = torch.cuda.Stream()

    def fused():
        return mega_mhc.mhc_shifted_post_pre_deep_gemm(
            x, streams, shares, gains, mix, *parameters, 2.0, 1e-4, 3, weight, 1e-6
        )

    def overlapped():
        outputs = mhc.mhc_shifted_post_pre(
            x, streams, gains, mix, *parameters, 1e-4, 2.0, 3, shares, weight, stream=side
        )
        torch.cuda.current_stream().wait_stream(side)
        return outputs[:5]

    outputs = run(fused if is_fused else overlapped, x)
    mixed = mhc_post_torch(x, streams, gains, mix)
    *mixes, layer_input, pre = mhc_pre_delayed_torch(mixed, *parameters, 1e-4, 2.0, 3, shares)
    expected = mixed, *mixes, normed(layer_input, weight).bfloat16(), pre
    assert_close(outputs, expected, **ROUNDING)
