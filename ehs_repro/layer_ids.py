"""Converts layer ids between conventions, by way of vLLM's."""

import re
from enum import Enum

from .errors import InputError


class Convention(str, Enum):
    vllm = "vllm"
    speculators = "speculators"
    torchspec = "torchspec"
    specforge = "specforge"
    modelopt_hf = "modelopt-hf"
    modelopt_vllm = "modelopt-vllm"
    transformers = "transformers"

    @property
    def offset(self) -> int:
        """vLLM counts the layers that a state has been through; these name the last one."""
        naming_layers = (Convention.torchspec, Convention.specforge, Convention.modelopt_hf)
        return 1 if self in naming_layers else 0


def to_vllm(ids: list[int], source: Convention, num_layers: int) -> list[int]:
    """In the order that vLLM saves columns, with the final state last."""
    highest = num_layers - source.offset
    for layer in ids:
        if not 0 <= layer <= highest:
            raise InputError(
                f"Layer id {layer} is out of range: {source.value} numbers the states of a "
                f"{num_layers}-layer model from 0 to {highest}."
            )
        if ids.count(layer) > 1:
            raise InputError(f"Layer id {layer} is given more than once.")
    return sorted({layer + source.offset for layer in ids} | {num_layers})


def from_vllm(ids: list[int], target: Convention) -> list[int]:
    if target.offset and 0 in ids:
        raise InputError(f"{target.value} has no id for the embeddings, which are vLLM's id 0.")
    return [layer - target.offset for layer in ids]


def inner_ids(ids: list[int], source: Convention, num_layers: int) -> list[int]:
    """As vLLM's, those that a drafter takes as inputs.

    Where a list names layers, it never means the final state, though the last layer gives it.
    """
    in_vllm = to_vllm(ids, source, num_layers)
    return in_vllm if source.offset and num_layers - 1 in ids else in_vllm[:-1]


def settings_for(inner: list[int], num_layers: int) -> dict[str, str]:
    """By tool, its option and value, or why it has none."""
    ids, outputs = sorted({*inner, num_layers}), [layer - 1 for layer in inner]
    spaced = " ".join(map(str, inner))
    no_id = "has no id for the embeddings" if 0 in inner else ""
    lone = "needs an id besides the final state" if not inner else ""
    twice = "cannot take the final state as an input too" if num_layers in inner else ""
    three = f"takes exactly 3 ids for EAGLE-3, not {len(inner)}" if len(inner) != 3 else ""
    return {
        "vllm": f'"eagle_aux_hidden_state_layer_ids": {ids}',
        "speculators launcher": f"--target-layer-ids {spaced or num_layers}",
        "speculators trainer": lone or twice or f"--target-layer-ids {spaced}",
        "torchspec": no_id or lone or f"inference.aux_hidden_states_layers: {outputs}",
        "specforge": no_id or three or f"model.aux_hidden_state_layer_ids: {outputs}",
        "modelopt-hf": no_id or lone or f"--aux-layers {','.join(map(str, outputs))}",
        "modelopt-vllm": lone or twice or f"--aux-layers {','.join(map(str, inner))}",
        "transformers": f"hidden_states[i] for i in {ids}",
    }


def parse_ids(words: list[str]) -> list[int]:
    """Accepts `2 5 10`, `2,5,10` and `[2, 5, 10],`."""
    text = " ".join(words)
    try:
        ids = [int(word) for word in re.findall(r"[^][(),\s]+", text)]
    except ValueError as error:
        raise InputError(f"Layer ids are whole numbers, as in 2,5,10; got {text!r}.") from error
    if not ids:
        raise InputError(f"There is no layer id in {text!r}; give some, as in 2,5,10.")
    return ids
