"""Recognizes, from a model's config, the quantized formats that the harness can write."""

from dataclasses import dataclass
from typing import Any, Literal

from .scaling_down import Fields, text_of


@dataclass(frozen=True)
class Quantization:
    """A supported quantization format, with its settings."""

    name: Literal["fp8", "block-fp8", "w4a16", "mxfp4"]
    config: dict[str, Any]
    """The checkpoint's `quantization_config`, from which vLLM builds its layers."""
    block: tuple[int, int] | None = None
    """The (rows, columns) of weights that share a scale, or None for one scale per matrix."""

    @property
    def rounds_activations(self) -> bool:
        return "fp8" in self.name

    @property
    def ignored(self) -> list[str]:
        """The patterns of the modules that the config leaves unquantized."""
        keys = ("modules_to_not_convert", "ignored_layers", "ignore")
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


def quantization_of(fields: Fields) -> Quantization | None:
    """Return the config's quantization, or None if it has none or its format is not supported."""
    config: Any = fields.get("quantization_config") or text_of(fields).get("quantization_config")
    match config:
        case {"quant_method": "fp8", "activation_scheme": "dynamic"}:
            if block := config.get("weight_block_size"):
                return Quantization("block-fp8", config, (block[0], block[1]))
            return Quantization("fp8", config)
        case {"quant_method": "compressed-tensors"} if group := _group_of_w4a16(config):
            return Quantization("w4a16", config, (1, group))
        case {"quant_method": "mxfp4"} if fields.get("model_type") == "gpt_oss":
            return Quantization("mxfp4", config, (1, 32))
    return None
