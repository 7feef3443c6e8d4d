"""Seeded weights, saved as a real checkpoint has them."""

import copy
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from .blueprint import Blueprint, CannotBuildError, change

_MOST_PARAMETERS = 30_000_000
_LEAST_SHARE = 0.3
_SPREAD = 0.09  # About one over the root of the hidden size, so that a product keeps its size.


def _setting(by_pattern: dict[str, float], name: str, default: Any) -> Any:
    return next((value for key, value in by_pattern.items() if re.search(key, name)), default)


def seeded(blueprint: Blueprint) -> Any:
    """In float32, with values that the blueprint's own type holds exactly."""
    family, fields = blueprint.family, copy.deepcopy(blueprint.fields)
    config = blueprint.reference.config_class.from_dict(fields, attn_implementation="eager")
    with torch.device("meta"):
        count = blueprint.reference(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise CannotBuildError(f"shrunk, it still has {count:,} parameters")
    torch.manual_seed(0)
    model = blueprint.reference(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and weight.isfinite().all():
            # Norms and biases too, or leaving one out would not show. They keep their centre.
            centre = _setting(family.centred, name, weight if weight.squeeze().ndim <= 1 else 0)
            weight.copy_((centre + _SPREAD * torch.randn_like(weight)).to(blueprint.dtype))
        elif name.endswith("tid2eid"):  # A table of experts by token, which starts out as zeros.
            weight.copy_(torch.rand(weight.shape).argsort())
    return model


def balance_embeddings(model: Any, states: torch.Tensor) -> None:
    """Beside a far larger first layer, their loss from the residual would pass for rounding."""
    share = float(states[:, 0].norm() / states[:, 1].norm())
    if 0 < share < _LEAST_SHARE:
        model.get_input_embeddings().weight *= 2 ** math.ceil(math.log2(_LEAST_SHARE / share))


def save(model: Any, blueprint: Blueprint, folder: Path) -> None:
    family = blueprint.family
    model.save_pretrained(folder)
    config = json.loads(model.config.to_json_string(use_diff=False))
    change(config, family.saved | {"architectures": [blueprint.name]})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "generation_config.json").unlink(missing_ok=True)
    if family.renamed or family.transposed:
        weights = {}
        for name, weight in load_file(folder / "model.safetensors").items():
            if any(re.search(pattern, name) for pattern in family.transposed):
                weight = weight.mT
            for pattern, new in family.renamed.items():
                if re.search(pattern, name):
                    name = "" if new is None else re.sub(pattern, new, name)
            if name:
                weights[name] = weight.contiguous().clone()
        save_file(weights, folder / "model.safetensors")
