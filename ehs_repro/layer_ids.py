"""Converts layer ids between conventions, by way of vLLM's."""

from enum import Enum

from .errors import InputError


class Convention(str, Enum):
    vllm = "vllm"
    speculators = "speculators"
    torchspec = "torchspec"
    specforge = "specforge"
    transformers = "transformers"

    @property
    def offset(self) -> int:
        """vLLM counts the layers that a state has been through; these two name the last one."""
        return 1 if self in (Convention.torchspec, Convention.specforge) else 0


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


def settings_for(ids: list[int]) -> dict[str, str]:
    """By tool, its option and value. `ids` are vLLM's, and end with the final state."""
    inner = ids[:-1]
    spaced, outputs = " ".join(map(str, inner)), [layer - 1 for layer in inner]
    no_id = "has no id for the embeddings" if 0 in inner else ""
    lone = "needs an id besides the final state" if not inner else ""
    three = f"takes exactly 3 ids for EAGLE-3, not {len(inner)}" if len(inner) != 3 else ""
    return {
        "vllm": f'"eagle_aux_hidden_state_layer_ids": {ids}',
        "speculators launcher": f"--target-layer-ids {spaced or ids[-1]}",
        "speculators trainer": lone or f"--target-layer-ids {spaced}",
        "torchspec": no_id or lone or f"inference.aux_hidden_states_layers: {outputs}",
        "specforge": no_id or three or f"model.aux_hidden_state_layer_ids: {outputs}",
        "transformers": f"hidden_states[i] for i in {ids}",
    }


def parse_ids(words: list[str]) -> list[int]:
    """Accepts `2 5 10`, `2,5,10` and `[2, 5, 10]`."""
    text = " ".join(words)
    try:
        return [int(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"Layer ids are whole numbers, as in 2,5,10; got {text!r}.") from error
