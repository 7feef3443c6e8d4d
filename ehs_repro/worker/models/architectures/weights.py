"""Builds a Transformers model with seeded weights, and names them as a real checkpoint does."""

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
from ....virtual_gpu import has_kernel_libraries
from ...errors import CannotBuildError
from .families import Family
from .fp4_weights import add_offsets
from .model_spec import ModelSpec

_MAX_PARAMETERS, _MAX_PARAMETERS_PER_LAYER = 30_000_000, 3_000_000
_MIN_EMBEDDING_SHARE = 0.3
_MIN_MLP_SHARE = 0.55
_MLPS = ("mlp", "feed_forward", "block_sparse_moe")
_QUERY_WEIGHTS = r"attn\.q_(proj|b_proj|norm)"
_SAMPLE_TOKENS = [1, 2, 3]
# About 1 / sqrt(hidden size), so that a matmul preserves the magnitude of its input.
_WEIGHT_STD = 0.09


def _setting(by_pattern: dict[str, float], name: str, default: Any) -> Any:
    """Return the value of the first regex key in `by_pattern` found in `name`, or `default`."""
    return next((value for key, value in by_pattern.items() if re.search(key, name)), default)


def _damping(name: str, weight: torch.Tensor) -> float:
    """Return the factor, at most 1, by which to multiply a random weight of a wider model.

    Those are the models with quantized weights or a quantized KV cache, and all models on an H100
    or a B200. The factor is smaller for wide matrices and for query weights, which would otherwise
    amplify the rounding error.
    """
    width = weight.shape[-1] if weight.dim() == 2 else 0
    return (0.5 if re.search(_QUERY_WEIGHTS, name) else 1) / math.sqrt(
        max(width * _WEIGHT_STD**2, 1)
    )


def seeded(spec: ModelSpec) -> Any:
    """Return a float32 Transformers model with seeded random weights.

    The weights are rounded to `spec.dtype`, so that vLLM can load the same values.
    """
    family, fields = spec.family, copy.deepcopy(spec.fields)
    kind = getattr(transformers, str(spec.class_name))
    config = kind.config_class.from_dict(fields, attn_implementation="eager")
    with torch.device("meta"):
        count = kind(config).num_parameters()
    if count > (limit := max(_MAX_PARAMETERS, spec.depth * _MAX_PARAMETERS_PER_LAYER)):
        raise CannotBuildError(
            f"the scaled-down model still has {count:,} parameters, "
            f"but ehs-repro's limit is {limit:,}"
        )
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    is_damped = spec.quantization or spec.rounds_to_fp8 or has_kernel_libraries()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and weight.isfinite().all():
            # Randomize norms and biases too, around their initial values. Otherwise a model that
            # skipped one would give the same output.
            centre = _setting(family.centred, name, weight if weight.squeeze().ndim <= 1 else 0)
            values = centre + _WEIGHT_STD * torch.randn_like(weight)
            values *= _damping(name, weight) if is_damped else 1
            weight.copy_(values.to(spec.dtype))
        # This table maps each token id to its experts, and is initially all zeros.
        elif name.endswith("tid2eid"):
            weight.copy_(torch.rand(weight.shape).argsort())
    if spec.quantization and spec.quantization.rounds_to_fp4:
        _balance_embeddings(model)
        add_offsets(model)
    elif spec.quantization and spec.rounds_to_fp8:
        _balance_mlps(model, _factor_in_fp8)
    elif spec.dtype == torch.bfloat16 or spec.rounds_to_fp8:
        _balance_mlps(model, _factor_in_bfloat16)
    _balance_embeddings(model)
    _suppress_placeholder_tokens(model, spec)
    return model


def _suppress_placeholder_tokens(model: Any, spec: ModelSpec) -> None:
    """Give a logit of 0 to the tokens that stand for an image, a video or audio.

    A random model could otherwise generate one. Transformers would then treat it as a placeholder,
    and vLLM as text.
    """
    for name, token in spec.fields.items():
        if re.fullmatch("(image|video|audio)_token_(id|index)", name) and type(token) is int:
            model.get_output_embeddings().weight[token] = 0


def _factor(share: float, least: float) -> int:
    """Return the smallest power of two, 1 or more, for which `share` * result >= `least`.

    Return 1 if `share` is 0. Multiplying by a power of two adds no rounding error to a weight.
    """
    return 2 ** math.ceil(math.log2(least / share)) if 0 < share < least else 1


def _balance_embeddings(model: Any) -> None:
    """Scale up the embeddings if their norm is under 30% of that of the first layer's output.

    Otherwise, a bug that drops the embeddings from the residual would look like rounding error.
    """
    states, _ = states_and_logits(model, _SAMPLE_TOKENS)
    share = float(states[:, 0].norm() / states[:, 1].norm())
    model.get_input_embeddings().weight *= _factor(share, _MIN_EMBEDDING_SHARE)


def _factor_in_bfloat16(number: int, output: torch.Tensor, state: torch.Tensor) -> float:
    return _factor(float(output.norm() / state.norm()), _MIN_MLP_SHARE)


def _factor_in_fp8(number: int, output: torch.Tensor, state: torch.Tensor) -> float:
    """Return the factor by which to scale an MLP's output, in a model with fp8 activations.

    `number` counts layers from 1. `output` is the MLP's output and `state` is the layer's. The
    factor makes the MLP's output 1.8 times the residual's norm in layer 1, and 0.4 times in later
    layers. Those stay small because each gated MLP doubles the rounding error of the layers before
    it.
    """
    wanted = 1.8 if number == 1 else 0.4
    return float(wanted * (state - output).norm() / output.norm())


def _balance_mlps(model: Any, factor_for: Callable[[int, Any, Any], float]) -> None:
    """Scale each MLP's output by `factor_for(layer number, MLP output, layer output)`.

    If an MLP's output were much smaller than the residual, losing one tensor-parallel rank's part
    of it would look like rounding error.
    """
    outputs: list[torch.Tensor] = []

    def keep_output(module: Any, inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output).clone())

    for number, layer in enumerate(decoder_parts(model)[0], 1):
        for mlp in filter(None, (getattr(layer, name, None) for name in _MLPS)):
            with mlp.register_forward_hook(keep_output):
                states, _ = states_and_logits(model, _SAMPLE_TOKENS)
            factor = factor_for(number, outputs[-1], states[:, number])
            for name, weight in mlp.named_parameters():
                if "down_proj" in name:
                    weight *= factor


def as_saved(model: Any) -> dict[str, torch.Tensor]:
    """Return the model's weights as `save_pretrained` writes them, by checkpoint name.

    Those names may differ from the names in the model's `state_dict`.
    """
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {
            name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()
        }


def checkpoint_name(name: str, family: Family) -> str:
    """Return the name that vLLM expects for a saved weight, or "" if the weight is left out."""
    for pattern, new in family.renamed.items():
        if re.search(pattern, name):
            name = "" if new is None else re.sub(pattern, new, name)
    return name


def renamed(saved: dict[str, torch.Tensor], family: Family) -> dict[str, torch.Tensor]:
    """Return the weights with the names and layouts that vLLM expects for this architecture.

    `family` holds the rules, from families.yaml, for which weights to transpose, rename or drop.
    """
    weights = {}
    for name, weight in saved.items():
        if any(re.search(pattern, name) for pattern in family.transposed):
            weight = weight.mT
        if new_name := checkpoint_name(name, family):
            weights[new_name] = weight.contiguous()
    return weights
