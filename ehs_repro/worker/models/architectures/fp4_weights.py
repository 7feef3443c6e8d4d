"""Adjusts a model's random weights, so that FP4 activations cannot hide a capture bug.

With random weights, rounding an MLP's activations to FP4 changes its output by 17%. After four
layers that is nearly as large an error as saving the wrong layer. A reference that also rounds does
not help, because the slightest difference in its inputs makes it round other values up.

So most of each MLP's output is made an offset that is similar for all tokens. The offset is a sum
over all neurons, in which the rounding errors cancel. It replaces the offset of the layer before,
so that layers differ much from each other, and tokens remain distinct at any depth.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....reference import decoder_parts, states_and_logits

_SAMPLE_TOKENS = [*range(1, 25)]
# The norm of a state's offset, relative to the part of the state that differs between tokens.
_OFFSET_SHARE = 0.7
# What the offset's weights add to a down projection's output if all of its inputs are 1, relative
# to what the random weights add.
_OFFSET_GAIN = 10
# After the first layer, attention mostly passes the offset on, together with its rounding error.
_LATER_ATTENTION_FACTOR = 0.25


def _make_neurons_positive(weights: dict[str, Tensor]) -> None:
    """Move each up projection towards its gate, so that their product is usually positive."""
    for name, weight in weights.items():
        if name.endswith((".gate_up_proj", ".gate_up_proj.weight")):
            gate, up = weight.chunk(2, -2)
        elif name.endswith(".gate_proj.weight"):
            gate, up = weight, weights.get(name.replace("gate_proj", "up_proj"), weight[:0])
        else:
            continue
        if up.shape == gate.shape:
            up.copy_((up + 2 * gate) / math.sqrt(5))


def _replace_offset(downs: list[Tensor], layer_output: Callable[[], Tensor]) -> None:
    """Change a layer's down projections, so that its output's mean over tokens is a new vector."""
    originals = [down.clone() for down in downs]
    for down in downs:
        down.zero_()
    without = layer_output()
    old = without.mean(0)
    change = _OFFSET_SHARE * (without - old).std() * torch.randn_like(old) - old
    for down, original in zip(downs, originals, strict=True):
        size = _OFFSET_GAIN * original.std() / math.sqrt(down.shape[-1])
        down.copy_(original + size * change[:, None] / change.std())
    factor = change.norm() / (layer_output() - without).mean(0).norm()
    for down in downs:
        down *= factor


def add_offsets(model: Any) -> None:
    """Give the output of each layer that has an MLP an offset of its own, in place."""
    hidden_size = model.get_input_embeddings().weight.shape[1]
    for number, layer in enumerate(decoder_parts(model)[0], 1):
        weights = {name: each for name, each in layer.named_parameters() if each.dim() > 1}
        _make_neurons_positive(weights)
        downs = []
        for name, weight in weights.items():
            if name.endswith((".o_proj.weight", ".out_proj.weight")) and number > 1:
                weight *= _LATER_ATTENTION_FACTOR
            elif ".down_proj" in name and weight.shape[-2] == hidden_size:
                downs.append(weight)

        def layer_output(number: int = number) -> Tensor:
            return states_and_logits(model, _SAMPLE_TOKENS)[0][:, number]

        if downs:
            _replace_offset(downs, layer_output)
