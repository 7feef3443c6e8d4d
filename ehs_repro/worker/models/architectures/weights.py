"""Seeded weights, saved as a real checkpoint has them."""

import copy
import math
import re
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from ....reference import decoder_parts, states_and_logits
from ...errors import CannotBuildError
from .families import Family
from .model_spec import Blueprint

_MOST_PARAMETERS = 30_000_000
_LEAST_SHARE = 0.3
_LEAST_SHARE_OF_AN_MLP = 0.55
_MLPS = ("mlp", "feed_forward", "block_sparse_moe")
_OF_QUERIES = r"attn\.q_(proj|b_proj|norm)"
_SOME_TOKENS = [1, 2, 3]
_SPREAD = 0.09  # About one over the root of the hidden size, so that a product keeps its size.


def _setting(by_pattern: dict[str, float], name: str, default: Any) -> Any:
    return next((value for key, value in by_pattern.items() if re.search(key, name)), default)


def _damping(name: str, weight: torch.Tensor) -> float:
    """Wide products and sharp attention would blow up the rounding of activations to fp8."""
    width = weight.shape[-1] if weight.dim() == 2 else 0
    return (0.5 if re.search(_OF_QUERIES, name) else 1) / math.sqrt(max(width * _SPREAD**2, 1))


def seeded(blueprint: Blueprint) -> Any:
    """In float32, with values that the blueprint's own type holds exactly."""
    family, fields = blueprint.family, copy.deepcopy(blueprint.fields)
    kind = getattr(transformers, str(blueprint.class_name))
    config = kind.config_class.from_dict(fields, attn_implementation="eager")
    with torch.device("meta"):
        count = kind(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise CannotBuildError(f"shrunk, it still has {count:,} parameters")
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and weight.isfinite().all():
            # Norms and biases too, or leaving one out would not show. They keep their centre.
            centre = _setting(family.centred, name, weight if weight.squeeze().ndim <= 1 else 0)
            values = centre + _SPREAD * torch.randn_like(weight)
            values *= _damping(name, weight) if blueprint.quantization else 1
            weight.copy_(values.to(blueprint.dtype))
        elif name.endswith("tid2eid"):  # A table of experts by token, which starts out as zeros.
            weight.copy_(torch.rand(weight.shape).argsort())
    if blueprint.quantization and blueprint.rounds_to_fp8:
        _balance_mlps(model, _factor_in_fp8)
    elif blueprint.dtype == torch.bfloat16 or blueprint.rounds_to_fp8:
        _balance_mlps(model, _factor_in_bfloat16)
    _balance_embeddings(model)
    return model


def _factor(share: float, least: float) -> int:
    """A power of two, which keeps a weight exact, that brings the share up to `least`."""
    return 2 ** math.ceil(math.log2(least / share)) if 0 < share < least else 1


def _balance_embeddings(model: Any) -> None:
    """Beside a far larger first layer, their loss from the residual would pass for rounding."""
    states, _ = states_and_logits(model, _SOME_TOKENS)
    share = float(states[:, 0].norm() / states[:, 1].norm())
    model.get_input_embeddings().weight *= _factor(share, _LEAST_SHARE)


def _factor_in_bfloat16(number: int, output: torch.Tensor, state: torch.Tensor) -> float:
    return _factor(float(output.norm() / state.norm()), _LEAST_SHARE_OF_AN_MLP)


def _factor_in_fp8(number: int, output: torch.Tensor, state: torch.Tensor) -> float:
    """Only the first is loud, as each gate doubles the error of what was rounded before it."""
    wanted = 1.8 if number == 1 else 0.4
    return float(wanted * (state - output).norm() / output.norm())


def _balance_mlps(model: Any, factor_for: Callable[[int, Any, Any], float]) -> None:
    """Beside a far larger residual, the loss of one rank's part would pass for rounding."""
    outputs: list[torch.Tensor] = []

    def keep_output(module: Any, inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output).clone())

    for number, layer in enumerate(decoder_parts(model)[0], 1):
        for mlp in filter(None, (getattr(layer, name, None) for name in _MLPS)):
            with mlp.register_forward_hook(keep_output):
                states, _ = states_and_logits(model, _SOME_TOKENS)
            factor = factor_for(number, outputs[-1], states[:, number])
            for name, weight in mlp.named_parameters():
                if "down_proj" in name:
                    weight *= factor


def as_saved(model: Any) -> dict[str, torch.Tensor]:
    """Under the names of a real checkpoint, which are not always those of the model."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {
            name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()
        }


def renamed(saved: dict[str, torch.Tensor], family: Family) -> dict[str, torch.Tensor]:
    weights = {}
    for name, weight in saved.items():
        if any(re.search(pattern, name) for pattern in family.transposed):
            weight = weight.mT
        for pattern, new in family.renamed.items():
            if re.search(pattern, name):
                name = "" if new is None else re.sub(pattern, new, name)
        if name:
            weights[name] = weight.contiguous()
    return weights
