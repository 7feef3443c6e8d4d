"""Quantizes a model's weights for vLLM, and dequantizes them to compute the expected outputs.

No vLLM code is used for either.
"""

import fnmatch
import re
import tempfile
import zlib
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import nvfp4, weights
from .model_spec import ModelSpec
from .quantization import Quantization

Stored = tuple[dict[str, Tensor], Tensor]
"""One quantized weight: its checkpoint tensors by name suffix, and its dequantized value."""

_PROJECTION = re.compile(
    r"(?!.*(vis|audio)).*\.(layers|blocks)\.\d+\..*"
    r"\.((q|k|v|o|gate|up|gate_up|down|out|[qk]v?_[ab])_proj\w*|qkv_proj|in_proj_(qkvz?|z)|w[123k]|wq_b"
    r"|(?<=attn\.)(wq_a|wkv|wo_[ab]))\.weight"
)
_FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
_SMALL_PROJECTION = r".*\.layers\.\d+\..*\.in_proj(_[ab]|_ba)?\.weight"
_QUANTIZED_WEIGHTS = {
    "mxfp4": _FUSED_EXPERTS,
    "nvfp4": re.compile(f"{_PROJECTION.pattern}|{_FUSED_EXPERTS.pattern}|{_SMALL_PROJECTION}"),
}
_FP8 = torch.float8_e4m3fn


def _scales(weight: Tensor, block: tuple[int, int], largest: float) -> tuple[Tensor, Tensor]:
    """Return a power-of-two scale for each tile of `weight`, and the scales in `weight`'s shape.

    `block` is the (rows, columns) of a tile, whose elements share one scale. `largest` is the
    largest magnitude that the quantized type can hold.
    """
    rows, columns = block
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[-1] % columns, 0, -weight.shape[-2] % rows)
    )
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = (blocks.abs().amax(dim=(-3, -1)) / largest).log2().ceil().exp2()
    # fp8 has range to spare, so vary its scales. A scale that vLLM loads into the wrong place then
    # changes the output.
    if largest > 8:
        scales *= torch.randint(4, scales.shape).exp2()
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return scales, spread[..., : weight.shape[-2], : weight.shape[-1]]


def _in_fp8(weight: Tensor, block: tuple[int, int] | None) -> Stored:
    scales, spread = _scales(weight, block or (len(weight), weight.shape[1]), torch.finfo(_FP8).max)
    codes = (weight / spread).to(_FP8)
    named = {".weight_scale_inv": scales} if block else {".weight_scale": scales.reshape(())}
    return {".weight": codes} | named, codes.float() * spread


def _packed(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Pack 4-bit codes into integers of `dtype`, with the first code in the lowest bits."""
    count = 2 * dtype.itemsize
    return (codes.long().unflatten(-1, (-1, count)) << 4 * torch.arange(count)).sum(-1).to(dtype)


def _in_int4(weight: Tensor, block: Any) -> Stored:
    scales, spread = _scales(weight, block, 7)
    codes = (weight / spread).round()
    stored = {
        ".weight_packed": _packed(codes + 8, torch.int32),
        ".weight_scale": scales,
        ".weight_shape": torch.tensor(weight.shape),
    }
    return stored, codes * spread


def _in_mxfp4(experts: Tensor, block: Any) -> Stored:
    weight = experts.mT  # Transformers stores expert weights as [experts, inputs, outputs].
    scales, spread = _scales(weight, block, 6)
    nearest = ((weight / spread).abs()[..., None] - nvfp4.FP4_VALUES).abs().argmin(-1)
    stored = {
        "_blocks": _packed(nearest + 8 * (weight < 0), torch.uint8).unflatten(-1, (-1, 16)),
        "_scales": (scales.log2() + 127).to(torch.uint8),
    }
    return stored, (weight.sign() * nvfp4.FP4_VALUES[nearest] * spread).mT


def _encoded(module: str, weight: Tensor, quantization: Quantization, largest: float) -> Stored:
    """Return the checkpoint's tensors for `module` by their full names, and its dequantized weight.

    `largest` bounds the magnitude of the model's weights.
    """
    if quantization.name == "nvfp4":
        return nvfp4.encode(module, weight, quantization, largest)
    encode = {"w4a16": _in_int4, "mxfp4": _in_mxfp4}.get(quantization.name, _in_fp8)
    stored, value = encode(weight, quantization.block)
    return {module + ending: tensor for ending, tensor in stored.items()}, value


def _is_ignored(module: str, quantization: Quantization) -> bool:
    return any(
        re.match(pattern[3:], module)
        if pattern.startswith("re:")
        else fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
        for pattern in quantization.ignored
    )


def quantize(model: Any, spec: ModelSpec) -> tuple[dict[str, Tensor], Any]:
    """Return the quantized checkpoint's tensors, and a new model with the dequantized weights."""
    quantization = spec.quantization
    assert quantization
    names = _QUANTIZED_WEIGHTS.get(quantization.name, _PROJECTION)
    checkpoint: dict[str, Tensor] = {}
    plain = weights.as_saved(model)
    largest = max(
        (float(plain[name].abs().max()) for name in plain if names.fullmatch(name)), default=0
    )
    for name, weight in plain.items():
        module = name.removesuffix(".weight")
        in_checkpoint = weights.checkpoint_name(name, spec.family).removesuffix(".weight")
        if names.fullmatch(name) and not _is_ignored(in_checkpoint, quantization):
            torch.manual_seed(zlib.crc32(name.encode()))
            stored, value = _encoded(module, weight, quantization, largest)
            checkpoint |= stored
            plain[name] = value.contiguous()
        else:
            checkpoint[name] = weight
    if quantization.has_fp8_cache and quantization.config["quant_method"].startswith("modelopt"):
        checkpoint |= nvfp4.cache_scales([*plain])
    with tempfile.TemporaryDirectory() as folder:
        save_file(plain, f"{folder}/model.safetensors")
        model.config.save_pretrained(folder)
        rounded = type(model).from_pretrained(folder, config=model.config, dtype=torch.float32)
    return checkpoint, rounded.eval().requires_grad_(False)
