"""Seeded weights, saved as a real checkpoint has them."""

import copy
import math
import re
import tempfile
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from ....reference import decoder_parts, states_and_logits
from .blueprint import Blueprint, CannotBuildError
from .families import Family

_MOST_PARAMETERS = 30_000_000
_LEAST_SHARE = 0.3
_LEAST_SHARE_OF_AN_MLP = 0.55
_MLPS = ("mlp", "feed_forward", "block_sparse_moe")
_SOME_TOKENS = [1, 2, 3]
_SPREAD = 0.09  # About one over the root of the hidden size, so that a product keeps its size.


def _setting(by_pattern: dict[str, float], name: str, default: Any) -> Any:
    return next((value for key, value in by_pattern.items() if re.search(key, name)), default)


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
            weight.copy_((centre + _SPREAD * torch.randn_like(weight)).to(blueprint.dtype))
        elif name.endswith("tid2eid"):  # A table of experts by token, which starts out as zeros.
            weight.copy_(torch.rand(weight.shape).argsort())
    if blueprint.dtype == torch.bfloat16 or blueprint.rounds_to_fp8:
        _balance_mlps(model)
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


def _balance_mlps(model: Any) -> None:
    """Beside a far larger residual, the loss of one rank's part would pass for rounding."""
    sizes: list[float] = []

    def note_size(module: Any, inputs: Any, output: Any) -> None:
        sizes.append(float((output[0] if isinstance(output, tuple) else output).norm()))

    for number, layer in enumerate(decoder_parts(model)[0], 1):
        for mlp in filter(None, (getattr(layer, name, None) for name in _MLPS)):
            with mlp.register_forward_hook(note_size):
                states, _ = states_and_logits(model, _SOME_TOKENS)
            factor = _factor(sizes[-1] / float(states[:, number].norm()), _LEAST_SHARE_OF_AN_MLP)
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
