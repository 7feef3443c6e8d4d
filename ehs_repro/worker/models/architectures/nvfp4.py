"""Writes a weight in NVFP4, as Model Optimizer and compressed-tensors store it.

A weight is the product of a 4-bit code, an fp8 scale for each 16 inputs, and one global scale. No
code of vLLM's or of the virtual GPU's is used here.
"""

import random
import re

import torch
from torch import Tensor

from .quantization import Quantization

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_BLOCK = 16
_LARGEST_SCALED = 6 * 448  # The largest code times the largest block scale.
_LARGEST_ACTIVATION = 64
# vLLM fuses these projections of a module into one layer, which has one global scale of each kind.
_FUSED = re.compile(
    r"\.((q|k|v|q_a|kv_a|gate|up)_proj(_with_mqa)?|in_proj_(qkvz?|z|[ab]|ba)|w[13])$"
)


def _global_scales(module: str, largest: float) -> tuple[float, float]:
    """Return the global scales of a module's weight and of its input.

    `largest` bounds the magnitude of the model's weights. The scales are larger than they need to
    be, by a factor that differs between modules, so that a misplaced scale changes the output.
    """
    seeded = random.Random(_FUSED.sub("", module))
    weight, inputs = (
        4 * largest * 16 ** seeded.random(),
        _LARGEST_ACTIVATION * 8 ** seeded.random(),
    )
    return weight / _LARGEST_SCALED, inputs / _LARGEST_SCALED


def _encode_matrix(
    module: str, weight: Tensor, quantization: Quantization, largest: float
) -> tuple[dict[str, Tensor], Tensor]:
    outer, of_inputs = map(torch.tensor, _global_scales(module, largest))
    blocks = weight.unflatten(-1, (-1, _BLOCK))
    # Blocks of random weights need nearly equal scales, so make them differ by up to 4 times.
    spare = 4 ** torch.rand(*blocks.shape[:-1], 1)
    wanted = blocks.abs().amax(-1, keepdim=True) / 6 * spare / outer
    scales = wanted.clamp(2**-6, 448).to(torch.float8_e4m3fn)
    steps = scales.float() * outer
    nearest = torch.bucketize(blocks.abs() / steps, (FP4_VALUES[1:] + FP4_VALUES[:-1]) / 2)
    codes = (nearest + 8 * (blocks < 0)).flatten(-2).to(torch.uint8)
    packed = codes[:, ::2] + 16 * codes[:, 1::2]
    if quantization.config["quant_method"] == "compressed-tensors":
        stored = {".weight_packed": packed, ".weight_global_scale": 1 / outer[None]}
        inputs = {".input_global_scale": 1 / of_inputs[None]}
    else:
        stored = {".weight": packed, ".weight_scale_2": outer}
        inputs = {".input_scale": of_inputs}
    stored |= {".weight_scale": scales[..., 0]} | (inputs if quantization.has_fp4_inputs else {})
    named = {module + ending: tensor for ending, tensor in stored.items()}
    return named, (blocks.sign() * FP4_VALUES[nearest] * steps).flatten(-2)


def encode(
    module: str, weight: Tensor, quantization: Quantization, largest: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the checkpoint's tensors for `module` by name, and the dequantized weight.

    `largest` bounds the magnitude of the model's weights. A weight that holds all experts of a
    layer is stored as one matrix for each expert and projection.
    """
    if weight.dim() == 2:
        return _encode_matrix(module, weight, quantization, largest)
    experts, _, projection = module.rpartition(".")
    parts = projection.split("_")[:-1]
    stored: dict[str, Tensor] = {}
    values = []
    for number, expert in enumerate(weight):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            name = f"{experts}.{number}.{part}_proj"
            tensors, value = _encode_matrix(name, matrix, quantization, largest)
            stored |= tensors
            values.append(value)
    return stored, torch.cat(values).view(weight.shape)


def cache_scales(names: list[str]) -> dict[str, Tensor]:
    """Return Model Optimizer's scales for an fp8 KV cache, for a model with the weights `names`."""
    layers = [
        name.removesuffix("v_proj.weight") for name in names if name.endswith(".v_proj.weight")
    ]
    scales = [f"{layer}{part}_proj.{part}_scale" for layer in layers for part in "kv"]
    return {name: torch.tensor(0.05 * 8 ** random.Random(name).random()) for name in scales}
