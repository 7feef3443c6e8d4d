"""Combines a user's `vllm serve` arguments with the few that a scaled-down run must change.

Both are parsed by vLLM, and merged as parsed values. An argument that ehs-repro has never heard of
therefore reaches the server exactly as the user wrote it.
"""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Collection
from typing import Any

from .serve_arguments import to_json


def merged(
    users: Namespace,
    own: Namespace,
    defaults: Namespace,
    forced: Collection[str],
    left_out: Collection[str],
) -> Namespace:
    """Return the user's arguments, with ehs-repro's `own` wherever the user left the default.

    The arguments in `left_out` are first reset to their `defaults`. Those in `forced` take
    ehs-repro's value even if the user gave another.
    """
    result = copy.deepcopy(users)
    for name, default in vars(defaults).items():
        if name in left_out:
            setattr(result, name, copy.deepcopy(default))
        theirs, ours = getattr(result, name), getattr(own, name)
        if to_json(theirs) == to_json(default):
            setattr(result, name, ours)
        elif name in forced:
            setattr(result, name, _MERGERS.get(name, _take_ours)(theirs, ours) if ours else ours)
    return result


def changes_between(users: Namespace, final: Namespace) -> dict[str, list[Any]]:
    """Return [the user's value, the final value] for each argument in which the two differ."""
    pairs = {
        name: [to_json(value), to_json(getattr(final, name))] for name, value in vars(users).items()
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _take_ours(theirs: Any, ours: Any) -> Any:
    return ours


def _speculative_config(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Keep the user's settings, with the scaled-down model's layer ids or drafter."""
    if "draft_model_config" in ours:
        return ours | theirs | {"draft_model_config": ours["draft_model_config"]}
    sized = ("revision", "max_model_len", "draft_tensor_parallel_size")
    return {key: value for key, value in theirs.items() if key not in sized} | ours


def _compilation_config(theirs: Any, ours: Any) -> Any:
    """Keep the user's settings, except for sizes and for the folders that vLLM writes to."""
    for field in dataclasses.fields(theirs):
        if "size" in field.name or field.name.endswith(("_dir", "_path", "_endpoints", "_points")):
            setattr(theirs, field.name, getattr(ours, field.name))
    return theirs


def _kv_transfer_config(theirs: Any, ours: Any) -> Any:
    """Keep the user's settings of the connector, except for its folder and its sizes.

    If the case runs another connector, as --connector makes it, that one is used instead.
    """
    if theirs.kv_connector != ours.kv_connector:
        return ours
    theirs.kv_connector_extra_config |= ours.kv_connector_extra_config
    return theirs


_MERGERS = {
    "speculative_config": _speculative_config,
    "compilation_config": _compilation_config,
    "kv_transfer_config": _kv_transfer_config,
}
