"""Validates the user's layer ids, and maps them onto a model with fewer layers."""

from typing import Any

from ..errors import InputError, WillNotStartError, did_you_mean
from ..final_state import FinalState

MAX_IDS = 24
_IDS_KEY = "eagle_aux_hidden_state_layer_ids"


def given_ids(given: dict[str, Any], depth: int | None) -> list[int] | None:
    """Return the layer ids that --speculative-config asks to extract, or None without that flag.

    `given` holds the `vllm serve` arguments. Raise InputError if the ids are missing, malformed,
    repeated, negative or above `depth`, the model's number of layers.
    """
    speculation = given.get("speculative_config") or {}
    draft = speculation.get("draft_model_config")
    config = draft.get("hf_config") if isinstance(draft, dict) else None
    config = config if isinstance(config, dict) else {}
    if not (ids := config.get(_IDS_KEY)):
        if speculation:
            near = [key for key in config if did_you_mean(key, [_IDS_KEY]) and key != _IDS_KEY]
            raise WillNotStartError(
                f"--speculative-config has no draft_model_config.hf_config.{_IDS_KEY}"
                + (
                    f"; it has {near[0]!r:.200}, which may be a typo."
                    if near
                    else ", which lists the layer ids."
                )
            )
        return None
    if not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise WillNotStartError(f"The layer ids are {ids!r:.200}, but must be a list of integers.")
    if len(set(ids)) < len(ids) or min(ids) < 0:
        raise InputError(
            f"The layer ids {ids} have a repeated or negative id, so vLLM would save the wrong "
            "layers. Give distinct ids of 0 or more."
        )
    if depth and max(ids) > depth:
        raise WillNotStartError(
            f"The layer id {max(ids)} does not exist: the model has ids 0 to {depth}."
        )
    return ids


def off_by_one_warning(ids: list[int], depth: int | None) -> str | None:
    """Return a warning if the highest id is one short of the final hidden state, and else None."""
    if not (depth and ids and max(ids) == depth - 1):
        return None
    return (
        f"The highest layer id is {depth - 1}, but this model's final hidden state is id {depth}. "
        "vLLM counts the embedding as id 0, whereas TorchSpec and SpecForge number the layers' "
        f"outputs from 0. If all your ids follow those, use {[each + 1 for each in ids]}. "
        "`ehs-repro layers` converts ids between tools."
    )


def describe_columns(ids: list[int], depth: int, final_state: FinalState | None) -> list[str]:
    """Return what each saved column holds, for a model with `depth` layers."""

    def describe(layer_id: int) -> str:
        if layer_id == depth and final_state:
            return final_state.describe(depth)
        source = f"output of layer {layer_id} of {depth}" if layer_id else "first layer's input"
        return f"Id {layer_id} is the {source}."

    return [*map(describe, sorted(ids))]


def limit_ids(ids: list[int]) -> list[int]:
    """Return at most 24 of the layer ids: the 23 lowest and the highest, in their original order.

    Both ends are kept because vLLM captures the embedding and the last layer's output in separate
    code.
    """
    kept = {*sorted(ids)[: MAX_IDS - 1], max(ids)}
    return [each for each in ids if each in kept]


def min_depth_for(ids: list[int], real_depth: int | None) -> int:
    """Return how many layers a scaled-down model needs to keep these layer ids distinct.

    The result is at least 4. `real_depth` is the number of layers of the user's model.
    """
    return max(len(set(ids) - {0, real_depth}) + 1, 4)


def mapped(ids: list[int], real_depth: int | None, depth: int) -> list[int]:
    """Map the layer ids of a model with `real_depth` layers onto a model with `depth` layers.

    The ids keep their order. Id 0 stays 0, and id `real_depth` becomes `depth`. The other ids are
    unchanged if all of them are below `depth`. Otherwise they become 1, 2, 3 and so on, from the
    lowest up.
    """
    inner = sorted(set(ids) - {0, real_depth})
    fits = not inner or inner[-1] < depth
    new = {old: old if fits else rank for rank, old in enumerate(inner, 1)}
    return [0 if old == 0 else new.get(old, depth) for old in ids]
