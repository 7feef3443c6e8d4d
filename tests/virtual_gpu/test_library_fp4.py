"""The NVFP4 kernels, compared with vLLM's emulation of NVFP4 in PyTorch."""

import flashinfer
import pytest
import torch
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fusion.act_nvfp4_quant import _act_nvfp4_quant
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation
from vllm.model_executor.layers.quantization.utils.nvfp4_utils import swizzle_blockscale
from vllm.utils.flashinfer import flashinfer_scaled_fp4_mm

FP8 = torch.float8_e4m3fn
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def scalar(value):
    return torch.tensor([value], dtype=torch.float32)


def decoded(packed):
    table = torch.tensor(MAGNITUDES + [-each for each in MAGNITUDES])
    return table[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]


def assert_quantizes(x, global_scale, packed, swizzled):
    """Assert that the codes and scales are those of `x`, and that the scales' padding is zero."""
    codes, scales = emulation.ref_nvfp4_quant(x.float(), global_scale, 16)
    # A value halfway between two codes can go either way, depending on the order of operations.
    assert (decoded(packed) != codes).float().mean() < 0.005
    expected = swizzle_blockscale(scales.to(FP8)).view(torch.uint8)
    assert swizzled.view(torch.uint8).flatten().equal(expected.flatten())


def test_ties_round_to_even_and_large_values_saturate():
    x = torch.zeros(2, 16, dtype=torch.bfloat16)
    x[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5, 6])
    x[1, :2] = torch.tensor([1e4, 448])
    packed, scales = ops.scaled_fp4_quant(x, scalar(1), is_sf_swizzled_layout=False)
    assert decoded(packed)[0, :8].tolist() == [0, 1, 1, 2, 2, -4, 4, 6]
    assert (decoded(packed)[1, :2].tolist(), scales.float().tolist()) == ([6, 1], [[1], [448]])


@pytest.mark.parametrize(
    "quantize",
    [
        ops.scaled_fp4_quant,
        flashinfer.fp4_quantize,
        lambda x, scale: torch.ops._C.scaled_fp4_quant(x, scale, True),
    ],
)
def test_quantization(run, quantize):
    x, scale = noise(130, 96), scalar(37)
    assert_quantizes(x, scale, *run(lambda: quantize(x, scale), x, scale))


def test_fused_activation_overwrites_the_padding_of_both_outputs(run):
    x, scale = noise(5, 96), scalar(37)
    packed, scales = ops.create_fp4_output_tensors(5, 48, x.device, True, padded_n=64)
    packed.fill_(255), scales.fill_(-1)
    run(lambda: torch.ops._C.silu_and_mul_nvfp4_quant(packed, scales, x, scale), x)
    gate, up = x.float().chunk(2, -1)
    activated = functional.pad((functional.silu(gate) * up).bfloat16(), (0, 16))
    assert_quantizes(activated, scale, packed, scales)


def test_triton_kernel_with_conversions_in_ptx():
    x, scale = noise(3, 64), scalar(37)
    assert_quantizes(x.relu().square(), scale, *_act_nvfp4_quant(x, scale, "relu2"))


def test_each_experts_scales_are_interleaved_separately(run):
    scales = torch.randint(1, 100, (2, 130, 6), dtype=torch.uint8)
    result = run(lambda: flashinfer.block_scale_interleave(scales), scales)
    assert result.equal(swizzle_blockscale(scales.view(FP8)).view(torch.uint8).flatten())


def test_matmuls(run):
    x, weight, scale, alpha = noise(5, 96), noise(160, 96), scalar(37), scalar(0.1 / 37**2)
    (a, a_scales), (b, b_scales) = (ops.scaled_fp4_quant(each, scale) for each in (x, weight))
    exact = [
        decoded(packed)
        * emulation.convert_swizzled_to_linear(scales.float(), len(packed), 96, 16)[
            :, :6
        ].repeat_interleave(16, 1)
        for packed, scales in ((a, a_scales), (b, b_scales))
    ]

    def multiply():
        operands = (a, b, a_scales, b_scales, alpha, torch.bfloat16)
        prepared = flashinfer.prepare_bf16_fp4_weights(b, b_scales, alpha, backend="cute-dsl")
        return (
            flashinfer_scaled_fp4_mm(*operands, backend="cute-dsl"),
            flashinfer.mm_bf16_fp4(x * 32, *prepared, backend="cute-dsl"),
        )

    both, weight_only = run(multiply, a, x, alpha)
    torch.testing.assert_close(both.float(), exact[0] @ exact[1].T * alpha, **ROUNDING)
    torch.testing.assert_close(weight_only.float(), x.float() * 32 @ exact[1].T * alpha, **ROUNDING)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_marlin(run, dtype):
    packed = torch.randint(256, (128, 64), dtype=torch.uint8)
    scales = (torch.rand(128, 8) * 20 + 1).to(FP8)
    expected = decoded(packed) * scales.float().repeat_interleave(16, 1) * 0.003
    layer = torch.nn.Module()
    layer.input_size_per_partition = layer.output_size_per_partition = 128
    layer.params_dtype = dtype
    tensors = {"weight": packed, "weight_scale": scales, "weight_global_scale": scalar(0.003)}
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    x, repacked = noise(3, 128).to(dtype), [getattr(layer, name) for name in tensors]
    result = run(lambda: marlin_utils_fp4.apply_fp4_marlin_linear(x, *repacked, None, 128, 128), x)
    torch.testing.assert_close(result.float(), x.float() @ expected.T, **ROUNDING)


def test_flash_mla_over_the_fp8_cache_of_an_nvfp4_checkpoint(run):
    q, cache = noise(2, 1, 4, 576).to(FP8), noise(3, 64, 1, 576).to(FP8)
    lengths, table, scales = int32s(70, 0), int32s([2, 0], [0, 0]), (scalar(0.5), scalar(2))
    extension = torch.ops._flashmla_extension_C
    schedule = extension.get_mla_decoding_metadata_dense_fp8(lengths, 4, 1)
    operands = (q, cache, 512, lengths, table, 0.04, True, *schedule, *scales)
    out, lse = run(lambda: extension.fwd_kvcache_mla_fp8(*operands), lengths, table)
    keys = cache.float()[[2, 0]].flatten(0, 2)[:70] * 2
    scores = q[0, 0].float() * 0.5 @ keys.T * 0.04
    torch.testing.assert_close(out[0, 0].float(), scores.softmax(-1) @ keys[:, :512], **ROUNDING)
    torch.testing.assert_close(lse[0, :, 0], scores.logsumexp(-1), **ROUNDING)
    assert not out[1].any()
