"""Recognizes, from a model's config, the quantized formats that the harness can write."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from ....virtual_gpu import gpu_model, is_active
from .scaling_down import Fields, text_of

# These models' NVFP4 checkpoints keep all experts in one tensor, which the harness does not write.
_FUSED_NVFP4_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


@dataclass(frozen=True)
class Quantization:
    """A supported quantization format, with its settings."""

    name: Literal["fp8", "block-fp8", "w4a16", "mxfp4", "nvfp4"]
    config: dict[str, Any]
    """The checkpoint's `quantization_config`, from which vLLM builds its layers."""
    block: tuple[int, int] | None = None
    """The (rows, columns) of weights that share a scale, or None for one scale per matrix."""
    has_fp4_inputs: bool = False
    """Whether the checkpoint has global scales with which to quantize each layer's input to FP4."""
    rounds_to_fp4: bool = False
    """Whether vLLM does quantize those inputs, which it does only on a GPU that multiplies FP4."""

    @property
    def has_fp8_cache(self) -> bool:
        """Whether the config makes vLLM default to an fp8 KV cache."""
        scheme = self.config.get("kv_cache_scheme")
        return isinstance(scheme, dict) and scheme.get("num_bits") == 8

    @property
    def rounds_activations(self) -> bool:
        """Whether vLLM rounds activations or the KV cache to 8 bits or fewer."""
        return "fp8" in self.name or self.has_fp8_cache or self.rounds_to_fp4

    @property
    def ignored(self) -> list[str]:
        """The patterns of the modules that the config leaves unquantized."""
        keys = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
        return [pattern for key in keys for pattern in self.config.get(key) or ()]


def _group_of_w4a16(config: dict[str, Any]) -> int | None:
    """Return the group size of a symmetric W4A16 compressed-tensors config, or else None."""
    match config.get("format"), [*(config.get("config_groups") or {}).values()]:
        case "pack-quantized", [{"weights": dict(weights)} as group]:
            form = [weights.get(key) for key in ("type", "num_bits", "symmetric", "strategy")]
            is_plain = not group.get("input_activations") and weights.get("actorder") != "group"
            if is_plain and form == ["int", 4, True, "group"]:
                return weights["group_size"]
    return None


def _multiplies_fp4() -> bool:
    """Return True if the GPU, virtual or real, is a Blackwell or later."""
    if is_active() or not torch.cuda.is_available():
        return gpu_model() == "b200"
    return torch.cuda.get_device_capability() >= (10, 0)


def _nvfp4(config: dict[str, Any]) -> Quantization:
    groups = (config.get("config_groups") or {}).values()
    is_weight_only = config.get("quant_algo") == "W4A16_NVFP4" or (
        bool(groups) and not any(group.get("input_activations") for group in groups)
    )
    rounds_to_fp4 = not is_weight_only and _multiplies_fp4()
    return Quantization("nvfp4", config, (1, 16), not is_weight_only, rounds_to_fp4)


def quantization_of(fields: Fields) -> Quantization | None:
    """Return the config's quantization, or None if it has none or its format is not supported."""
    config: Any = fields.get("quantization_config") or text_of(fields).get("quantization_config")
    match config:
        case _ if (
            fields.get("model_type") in _FUSED_NVFP4_EXPERTS and "nvfp4" in str(config).lower()
        ):
            return None
        case {"quant_method": "fp8", "activation_scheme": "dynamic"}:
            if block := config.get("weight_block_size"):
                return Quantization("block-fp8", config, (block[0], block[1]))
            return Quantization("fp8", config)
        case {"quant_method": "compressed-tensors"} if group := _group_of_w4a16(config):
            return Quantization("w4a16", config, (1, group))
        case {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}:
            return _nvfp4(config)
        case {"quant_method": "modelopt" | "modelopt_fp4", "quant_algo": "NVFP4" | "W4A16_NVFP4"}:
            return _nvfp4(config)
        case {"quant_method": "mxfp4"} if fields.get("model_type") == "gpt_oss":
            return Quantization("mxfp4", config, (1, 32))
    return None
