"""Converts layer ids between the numbering conventions of vLLM and of drafter training tools.

Every conversion goes through vLLM's convention: id 0 is the embedding, and id i is the state after
i layers. For a model of N layers, id N is called the final state.
"""

import re
from enum import Enum

from .errors import InputError


class Convention(str, Enum):
    """A tool's way of numbering hidden states. docs/layers.md describes each one."""

    vllm = "vllm"
    speculators = "speculators"
    torchspec = "torchspec"
    specforge = "specforge"
    modelopt_hf = "modelopt-hf"
    modelopt_vllm = "modelopt-vllm"
    transformers = "transformers"

    @property
    def offset(self) -> int:
        """The number to add to this convention's ids to get vLLM's ids.

        It is 1 for tools whose id is the zero-based index of the layer that produced the state.
        """
        naming_layers = (Convention.torchspec, Convention.specforge, Convention.modelopt_hf)
        return 1 if self in naming_layers else 0


def to_vllm(ids: list[int], source: Convention, num_layers: int) -> list[int]:
    """Convert layer ids from the `source` tool's convention to vLLM's, and sort them.

    Id `num_layers`, the last layer's output, is always added. Raise InputError if an id is repeated
    or out of range.
    """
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


def from_vllm(ids: list[int], destination: Convention) -> list[int]:
    """Convert vLLM's layer ids to the numbering that the `destination` tool uses."""
    if destination.offset and 0 in ids:
        raise InputError(
            f"{destination.value} has no id for the embeddings, which are vLLM's id 0."
        )
    return [layer - destination.offset for layer in ids]


def inner_ids(ids: list[int], source: Convention, num_layers: int) -> list[int]:
    """Return the sorted vLLM layer ids of the hidden states that a drafter takes as inputs.

    `ids` are in the `source` tool's convention. The result normally omits vLLM's id `num_layers`,
    the last layer's output, which is saved as the training target and not as an input. The
    exception is a tool such as TorchSpec, whose id i means the output of layer i. Such a tool lists
    only drafter inputs, so if `ids` name the last layer, the result keeps it.
    """
    in_vllm = to_vllm(ids, source, num_layers)
    return in_vllm if source.offset and num_layers - 1 in ids else in_vllm[:-1]


def settings_for(inner: list[int], num_layers: int) -> dict[str, str]:
    """Map each tool's name to the setting that makes the tool use the layer ids in `inner`.

    `inner` holds the vLLM ids of the hidden states that the drafter takes as inputs. For a tool
    that cannot express those ids, the value is a phrase that says why.
    """
    ids, outputs = sorted({*inner, num_layers}), [layer - 1 for layer in inner]
    spaced = " ".join(map(str, inner))
    no_embedding_id = "has no id for the embeddings" if 0 in inner else ""
    only_final = "needs a layer id other than the last layer's output" if not inner else ""
    final_as_input = (
        "cannot use the last layer's output as a drafter input" if num_layers in inner else ""
    )
    not_three = f"takes exactly 3 ids for EAGLE-3, not {len(inner)}" if len(inner) != 3 else ""
    return {
        "vllm": f'"eagle_aux_hidden_state_layer_ids": {ids}',
        "speculators launcher": f"--target-layer-ids {spaced or num_layers}",
        "speculators trainer": only_final or final_as_input or f"--target-layer-ids {spaced}",
        "torchspec": no_embedding_id
        or only_final
        or f"inference.aux_hidden_states_layers: {outputs}",
        "specforge": no_embedding_id or not_three or f"model.aux_hidden_state_layer_ids: {outputs}",
        "modelopt-hf": no_embedding_id
        or only_final
        or f"--aux-layers {','.join(map(str, outputs))}",
        "modelopt-vllm": only_final
        or final_as_input
        or f"--aux-layers {','.join(map(str, inner))}",
        "transformers": f"hidden_states[i] for i in {ids}",
    }


def parse_ids(words: list[str]) -> list[int]:
    """Parse layer ids written as `2 5 10`, `2,5,10` or `[2, 5, 10],`."""
    text = " ".join(words)
    try:
        ids = [int(word) for word in re.findall(r"[^][(),\s]+", text)]
    except ValueError as error:
        raise InputError(f"Layer ids must be whole numbers, as in 2,5,10; got {text!r}.") from error
    if not ids:
        raise InputError(f"There is no layer id in {text!r}; give some, as in 2,5,10.")
    return ids
