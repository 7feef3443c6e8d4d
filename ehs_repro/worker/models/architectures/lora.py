"""LoRA adapters with seeded weights: saves them for vLLM, and merges them into the reference."""

import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ....reference import decoder_parts
from ...errors import CannotBuildError

RANK = 8
_ALPHA = 16  # This differs from the rank, so that a missing scale factor changes the output.
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_UPDATE_SHARE = 0.5
"""The norm of an adapter's update to a weight matrix, as a fraction of that matrix's norm."""


def _adapted_layers(model: Any) -> dict[str, torch.nn.Linear]:
    """Return the decoder's attention and MLP projections by name, except those of experts."""
    in_decoder = {id(module) for layer in decoder_parts(model)[0] for module in layer.modules()}
    found = {
        name: module
        for name, module in model.named_modules()
        if id(module) in in_decoder
        and isinstance(module, torch.nn.Linear)
        and name.endswith(_PROJECTIONS)
        and "expert" not in name
    }
    if not found:
        raise CannotBuildError(
            f"ehs-repro's LoRA adapters need layers named {', '.join(_PROJECTIONS)}, and this "
            "architecture has none"
        )
    return found


def _factors(
    layer: torch.nn.Linear, seed: str, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the matrices A and B of one layer, whose update is `_ALPHA / RANK * B @ A`."""
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    std = math.sqrt(_UPDATE_SHARE * float(layer.weight.std()) * math.sqrt(RANK) / _ALPHA)
    a = torch.randn(RANK, layer.in_features, generator=generator) * std
    b = torch.randn(layer.out_features, RANK, generator=generator) * std
    return a.to(dtype), b.to(dtype)


def save_adapter(model: Any, seed: str, dtype: torch.dtype, folder: Path) -> None:
    """Write the adapter that `seed` selects to `folder`, in the format of the PEFT library."""
    layers = _adapted_layers(model)
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": matrix
        for name, layer in layers.items()
        for letter, matrix in zip("AB", _factors(layer, f"{seed}/{name}", dtype), strict=True)
    }
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": _ALPHA, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    # vLLM may still have the old file mapped into memory, so write a new file in its place.
    (path := folder / "adapter_model.safetensors").unlink(missing_ok=True)
    save_file(tensors, path)


@contextmanager
def merged(model: Any, seed: str | None, dtype: torch.dtype) -> Iterator[None]:
    """Add the adapter that `seed` selects, if any, to the model's weights in a `with` block."""
    layers = _adapted_layers(model) if seed else {}
    originals = {layer: layer.weight.data for layer in layers.values()}
    try:
        for name, layer in layers.items():
            a, b = _factors(layer, f"{seed}/{name}", dtype)
            layer.weight.data = originals[layer] + _ALPHA / RANK * b.float() @ a.float()
        yield
    finally:
        for layer, weight in originals.items():
            layer.weight.data = weight
