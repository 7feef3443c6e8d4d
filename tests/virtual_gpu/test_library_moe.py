"""Compares the mixture-of-experts kernels of FlashInfer and `triton_kernels` with plain torch.

vLLM's own functions prepare the weights, so the layouts are tested against vLLM's too.
"""

from types import SimpleNamespace

import flashinfer
import pytest
import torch
from flashinfer.fused_moe import ActivationType, RoutingMethodType, WeightLayout
from kernel_fixtures import noise, on_the_device, run  # noqa: F401
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as gpt_oss
from vllm.model_executor.layers.fused_moe.experts.trtllm_mxfp4_moe import TrtLlmMxfp4ExpertsBase
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import PrecisionConfig
from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe, mxfp4_utils
from vllm.model_executor.layers.quantization.utils import flashinfer_utils as prepare

from ehs_repro.virtual_gpu.errors import NoStandInError

TOKENS, SIZE, EXPERTS, TOP_K = 9, 128, 8, 2
LOCAL = range(4, 8)
"""The experts of the second of two expert-parallel ranks, which every test runs."""
SHARD = {
    "num_experts": EXPERTS,
    "top_k": TOP_K,
    "n_group": None,
    "topk_group": None,
    "intermediate_size": SIZE,
    "local_expert_offset": LOCAL.start,
    "local_num_experts": len(LOCAL),
    "routed_scaling_factor": None,
    "routing_method_type": RoutingMethodType.Renormalize,
}
FP8 = torch.float8_e4m3fn


def swiglu(gate, up):
    return functional.silu(gate) * up


def swiglu_oai(gate, up, limit=7.0):
    gate = gate.clamp(max=limit)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def expected(x, w13, w2, ids, weights, activation=swiglu, biases=(0, 0)):
    """Return the local experts' output, computed on the CPU from vLLM's [gate; up] weights."""
    x, w13, w2, weights = (each.cpu().float() for each in (x, w13, w2, weights))
    first, second = (each.cpu()[:, None] if torch.is_tensor(each) else each for each in biases)
    outputs = activation(*(x @ w13.mT + first).chunk(2, -1)) @ w2.mT + second
    return sum(
        ((ids.cpu() == expert) * weights).sum(1, keepdim=True) * output
        for expert, output in zip(LOCAL, outputs, strict=True)
    )


def assert_near(actual, wanted, tolerance=0.01):
    assert (actual.cpu().float() - wanted).norm() < tolerance * wanted.norm()


@pytest.fixture
def layer():
    logits = torch.randn(TOKENS, EXPERTS)
    top = logits.topk(TOP_K)
    return SimpleNamespace(
        x=noise(TOKENS, SIZE),
        w13=noise(len(LOCAL), 2 * SIZE, SIZE) / 8,
        w2=noise(len(LOCAL), SIZE, SIZE) / 8,
        logits=logits,
        routes=(top.indices.int(), top.values.softmax(1)),
    )


def per_expert(value):
    return torch.full((len(LOCAL),), value)


def blocked(layer):
    weights = (layer.w13.clone(), layer.w2.clone())
    return prepare.convert_moe_weights_to_flashinfer_trtllm_block_layout({}, *weights)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, swiglu),
        (
            {"swiglu_alpha": 1.702, "swiglu_beta": 1, "swiglu_limit": 1},
            lambda *x: swiglu_oai(*x, 1),
        ),
        ({"situ_beta": 2}, lambda gate, up: 2 * (gate / 2).tanh() * gate.sigmoid() * up),
        (
            {"activation_type": ActivationType.GegluTanh},
            lambda gate, up: functional.gelu(gate) * up,
        ),
    ],
)
def test_hopper_experts_overwrite_their_output(run, layer, options, activation):
    w13 = prepare.interleave_w13_up_gate_for_flashinfer_cutedsl_sm90(layer.w13)
    out = torch.full_like(layer.x, torch.nan)
    arguments = (layer.x, *layer.routes, w13, layer.w2, EXPERTS, TOP_K, len(LOCAL), LOCAL.start)
    run(lambda: flashinfer.cute_dsl_fused_moe_bf16(*arguments, moe_output=out, **options), layer.x)
    assert_near(out, expected(layer.x, layer.w13, layer.w2, *layer.routes, activation))


@pytest.mark.parametrize("method", ["Default", "Renormalize", "Sigmoid", "MiniMax2", "DeepSeekV3"])
def test_trtllm_routes_tokens(run, layer, method):
    bias = torch.randn(EXPERTS)
    scores = (
        layer.logits.softmax(1) if method in ("Default", "Renormalize") else layer.logits.sigmoid()
    )
    is_biased = method in ("MiniMax2", "DeepSeekV3")
    preference = scores + bias * is_biased
    if method == "DeepSeekV3":
        best = preference.view(TOKENS, 2, -1).topk(2).values.sum(2).argmax(1, keepdim=True)
        preference = preference.masked_fill(torch.arange(EXPERTS) // 4 != best, -torch.inf)
    ids = preference.topk(TOP_K).indices
    weights = scores.gather(1, ids)
    if method not in ("Default", "Sigmoid"):
        weights *= (2.5 if is_biased else 1) / weights.sum(1, keepdim=True)
    replay = torch.full((TOKENS + 1, TOP_K), -7, dtype=torch.int16)
    options = SHARD | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    options |= {"routing_method_type": RoutingMethodType[method], "routing_replay_out": replay}
    arguments = (layer.logits, bias, layer.x, *blocked(layer))
    out = run(lambda: flashinfer.trtllm_bf16_moe(*arguments, **options), layer.x, layer.logits)
    assert_near(out, expected(layer.x, layer.w13, layer.w2, ids, weights))
    assert replay.tolist() == [*ids.tolist(), [-7, -7]]


def test_trtllm_leaves_the_weighted_sum_to_the_caller(run, layer):
    ids, weights = layer.routes
    packed = ids << 16 | weights.bfloat16().view(torch.int16).int()
    arguments = (packed, layer.x, *blocked(layer))
    results, weights, rows = run(
        lambda: flashinfer.trtllm_bf16_routed_moe(*arguments, **SHARD, do_finalize=False), layer.x
    )
    rows = rows.view_as(ids)
    assert torch.equal(rows < 0, ids < LOCAL.start)
    parts = torch.where(rows[..., None] < 0, 0, results[rows] * weights[..., None])
    assert_near(parts.sum(1), expected(layer.x, layer.w13, layer.w2, *layer.routes))


def test_unimplemented_arguments_are_refused(layer):
    arguments = (layer.routes, layer.x, *blocked(layer))
    with pytest.raises(NoStandInError, match="gemm1_lora_delta"):
        flashinfer.trtllm_bf16_routed_moe(*arguments, **SHARD, gemm1_lora_delta=layer.x)


def cutlass(layer, x, w13, w2, scales, **options):
    out = torch.full_like(layer.x, torch.nan)
    arguments = (x, *layer.routes, w13, w2, torch.bfloat16, scales)
    flashinfer.cutlass_fused_moe(*arguments, ep_size=2, ep_rank=1, output=out, **options)
    return out


def test_cutlass_unquantized(run, layer):
    w31 = prepare.swap_w13_to_w31(layer.w13)
    out = run(lambda: cutlass(layer, layer.x, w31, layer.w2, []), layer.x)
    assert_near(out, expected(layer.x, layer.w13, layer.w2, *layer.routes))


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm", "trtllm for Llama 4"])
def test_per_tensor_fp8(run, layer, kernel):
    x, w13, w2 = (each.to(FP8) for each in (layer.x * 4, layer.w13 * 8, layer.w2 * 8))
    first, second = (0.1 + torch.rand(len(LOCAL)) / 10 for _ in range(2))
    plain = (x.float() / 4, w13.float() * first.view(-1, 1, 1), w2.float() * second.view(-1, 1, 1))
    wanted = expected(*plain, *layer.routes)
    w31 = prepare.swap_w13_to_w31(w13.view(torch.uint8)).view(FP8)
    if kernel == "cutlass":
        scales = [first / 4, torch.tensor(2.0), second / 2, torch.tensor(0.25)]
        return assert_near(run(lambda: cutlass(layer, x, w31, w2, scales), x), wanted, 0.05)
    options = SHARD | {"use_routing_scales_on_input": kernel != "trtllm"}
    if kernel != "trtllm":
        options |= {"top_k": 1, "routing_method_type": RoutingMethodType.Llama4}
        top = layer.logits.topk(1)
        rows = plain[0] * top.values.sigmoid()
        wanted = expected(rows, *plain[1:], top.indices, torch.ones(TOKENS, 1))
    prepare.rotate_weights_for_fi_trtllm_fp8_per_tensor_moe(w31, w2, True)
    arguments = (layer.logits, None, x, w31, first / 4 * 2, first / 4, w2, second / 2)
    out = run(lambda: flashinfer.trtllm_fp8_per_tensor_scale_moe(*arguments, **options), x)
    assert_near(out, wanted, 0.05)


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm"])
def test_block_fp8(run, layer, kernel):
    x, w13, w2 = (each.to(FP8) for each in (layer.x, layer.w13, layer.w2))
    x_scales, first, second = (
        0.5 + torch.rand(shape) for shape in [(TOKENS, 1), (len(LOCAL), 2, 1), (len(LOCAL), 1, 1)]
    )
    rows = (x.float() * x_scales).bfloat16()
    plain = (rows, w13.float() * first.repeat_interleave(SIZE, 1), w2.float() * second)
    w31, first = prepare.swap_w13_to_w31(w13.view(torch.uint8)).view(FP8), first.flip(1)
    if kernel == "cutlass":
        options = {"use_deepseek_fp8_block_scale": True}
        out = run(lambda: cutlass(layer, rows, w31, w2, [first, second], **options), rows)
    else:
        w31, w2 = prepare._shuffle_deepseek_fp8_moe_weights(w31, w2)
        arguments = (layer.logits, None, x, x_scales.T.contiguous(), w31, first, w2, second)
        options = SHARD | {"use_shuffled_weight": True, "weight_layout": WeightLayout.BlockMajorK}
        out = run(lambda: flashinfer.trtllm_fp8_block_scale_moe(*arguments, **options), x)
    assert_near(out, expected(*plain, *layer.routes), 0.07)


def random_fp4(*shape, block):
    """Return random packed codes, their block scales as uint8, and the values that they encode."""
    codes = torch.randint(16, shape)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    exponents = torch.randint(-6, -3, (*shape[:-1], shape[-1] // block))
    scales = exponents.float().exp2()
    stored = scales.to(FP8).view(torch.uint8) if block == 16 else (exponents + 127).byte()
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    return packed, stored, values * scales.repeat_interleave(block, -1)


@pytest.mark.parametrize("kernel", ["cutlass", "trtllm"])
def test_nvfp4(run, layer, kernel):
    x, x_scales, rows = random_fp4(TOKENS, SIZE, block=16)
    w13, first, plain13 = random_fp4(*layer.w13.shape, block=16)
    w2, second, plain2 = random_fp4(*layer.w2.shape, block=16)
    w31, first = prepare.swap_w13_to_w31(w13), prepare.swap_w13_to_w31(first)
    if kernel == "cutlass":
        swizzle = flashinfer.block_scale_interleave
        first, second = (swizzle(each).view(each.shape) for each in (first, second))
        scales = [
            per_expert(1.0),
            first,
            per_expert(8.0),
            per_expert(4.0),
            second,
            per_expert(0.25),
        ]
        arguments = (layer, x, w31.view(torch.long), w2.view(torch.long), scales)
        x_scales = swizzle(x_scales)
        out = run(lambda: cutlass(*arguments, input_sf=x_scales), x)
    else:
        weights = flashinfer_fp4_moe.prepare_static_weights_for_trtllm_fp4_moe(
            w31, w2, first, second, SIZE, SIZE, len(LOCAL), True
        )
        arguments = (layer.routes, None, x, x_scales.view(FP8), *weights[:2], *[None] * 4)
        arguments += (*weights[2:], None, per_expert(32.0), per_expert(8.0), per_expert(0.25))
        [out] = run(lambda: flashinfer.trtllm_fp4_block_scale_routed_moe(*arguments, **SHARD), x)
    # The kernels round the activation to 4 bits, and the reference does not.
    assert_near(out, expected(8 * rows, plain13, plain2, *layer.routes), 0.15)


@pytest.mark.parametrize("kernel", ["trtllm", "trtllm with MXFP8 inputs", "triton"])
def test_mxfp4_with_biases(run, layer, kernel):
    w13, first, plain13 = random_fp4(*layer.w13.shape, block=32)
    w2, second, plain2 = random_fp4(*layer.w2.shape, block=32)
    biases = (torch.randn(w13.shape[:2]), torch.randn(w2.shape[:2]))
    wanted = expected(layer.x, plain13, plain2, *layer.routes, swiglu_oai, biases)
    if kernel == "triton":
        order = torch.arange(2 * SIZE).view(2, -1).T.flatten()
        w13, _, first = mxfp4_utils._swizzle_mxfp4(w13[:, order], first[:, order])
        w2, _, second = mxfp4_utils._swizzle_mxfp4(w2, second)
        options = {
            "expert_map": (torch.arange(EXPERTS) - LOCAL.start).clamp_min(-1),
            "quant_config": SimpleNamespace(
                w1_bias=biases[0][:, order],
                w2_bias=biases[1],
                w1_precision=PrecisionConfig(weight_scale=first),
                w2_precision=PrecisionConfig(weight_scale=second),
            ),
        }
        arguments = (layer.x, w13, w2, layer.logits, TOP_K, True)
        out = run(lambda: gpt_oss.triton_kernel_moe_forward(*arguments, **options), layer.x)
        return assert_near(out, wanted)
    w13, w2, first, second, *biases = TrtLlmMxfp4ExpertsBase.prepare_mxfp4_weights(
        None, w13, w2, first, second, *biases, None
    )
    weights = (w13, first, biases[0], *map(per_expert, (1.702, 1.0, 7.0)), w2, second, biases[1])
    unpadded = layer.x.new_empty(TOKENS, SIZE - 8)

    def work():
        inputs = (
            (layer.x, None) if kernel == "trtllm" else flashinfer.mxfp8_quantize(layer.x, False)
        )
        arguments = (layer.logits, None, *inputs, *weights, None, None, None)
        flashinfer.trtllm_fp4_block_scale_moe(*arguments, **SHARD, output=unpadded)

    run(work, layer.x)
    assert_near(unpadded, wanted[:, :-8], 0.01 if kernel == "trtllm" else 0.07)
