"""Which tensors are the states in each tool's files."""

from collections.abc import Collection
from typing import Any

from .sample import (
    FLOATS,
    CannotTellError,
    DamagedError,
    NotStatesError,
    OnlyTokensError,
    Parts,
    Stored,
)

_PLAINLY_NO_FLOATS = ("I32", "I64", "BOOL")
# By the key of the inner layers, side by side: the layout, and the keys that its final state may
# have. The first that fits is taken.
_PICKLED = {
    "aux_hidden_state": ("specforge", ["hidden_state"]),
    "aux_hidden_states": ("modelopt", ["hidden_states"]),
    # TorchSpec, SpecForge's DSpark and its DFlash, which has no final state.
    "hidden_states": ("flat", ["last_hidden_states", "target_last_hidden_states"]),
    "hidden_state": ("specforge", ["target"]),  # And speculators' first.
}
_MASKS = ("loss_mask", "attention_mask")
_MAY_BE_NONE = ("aux_hidden_state", "aux_hidden_states", "last_hidden_states")


def _check(name: str, states: Stored, rank: int) -> Stored:
    if states.dtype not in (*FLOATS, *_PLAINLY_NO_FLOATS):
        raise CannotTellError(f"its {name} are of the unknown dtype {states.dtype:.40}")
    if len(states.shape) != rank or states.dtype not in FLOATS or 0 in states.shape[1:]:
        # Another tool may save one layer, a batch or quantized states under the same key.
        detail = f"{name} is {states.dtype} {[*states.shape]}"
        raise DamagedError("bad-shape", detail, certain=False)
    return states


def _has_unknown_tensors(record: dict[Any, Any], known: Collection[str]) -> bool:
    return any(
        isinstance(value, (Stored, list, tuple)) and key not in (*known, *_MASKS)
        for key, value in record.items()
    )


def _masks(record: dict[Any, Any]) -> dict[str, Any]:
    return {key: record[key].unbatched(1) for key in _MASKS if isinstance(record.get(key), Stored)}


def of_safetensors(tensors: dict[str, Stored]) -> Parts:
    """vLLM's and speculators', whose fp8 files have a scale for each token."""
    unknown = _has_unknown_tensors(tensors, ("hidden_states", "hidden_states_scales", "token_ids"))
    if "hidden_states" not in tensors:
        raise OnlyTokensError(certain=not unknown)
    states = _check("hidden_states", tensors["hidden_states"], 3)
    if scales := tensors.get("hidden_states_scales"):
        if (
            scales.dtype not in FLOATS
            or scales.shape[1:] not in ((), (1,), (1, 1))
            or not scales.shape
        ):
            raise CannotTellError(
                f"its scales are {scales.dtype:.40} {[*scales.shape]}, which is not known"
            )
        if scales.shape[0] != states.shape[0]:
            is_by_another_axis = scales.shape[0] in (1, *states.shape[1:])
            detail = f"{scales.shape[0]} scales for {states.shape[0]} rows"
            raise DamagedError("bad-scale", detail, certain=not is_by_another_axis)
    ids = tensors.get("token_ids")
    return Parts(
        "safetensors", [states], ids, scales, has_unknown_tensors=unknown, **_masks(tensors)
    )


def _tensor(name: str, value: Any) -> Stored:
    if value is None:
        raise DamagedError("missing-key", f"its {name} is None")
    if not isinstance(value, Stored):
        raise CannotTellError(f"its {name} is no tensor")
    return value


def _block(name: str, value: Any) -> Stored:
    block = _tensor(name, value).unbatched(2)
    if len(block.shape) > 2:
        raise CannotTellError(f"its {name} is {[*block.shape]}, as no known tool saves it")
    return _check(name, block, 2)


def _is_left_out(name: str, value: Any) -> bool:
    """As a tool saves layers that nobody asked for."""
    is_empty = isinstance(value, Stored) and 0 in value.shape[-1:]
    return name in _MAY_BE_NONE and (value is None or is_empty)


def _named_states(record: dict[Any, Any], keys: list[str]) -> dict[str, Any]:
    """speculators' older files have a list, with a tensor for each layer."""
    named: dict[str, Any] = {}
    for key in keys:
        if isinstance(record[key], (list, tuple)):
            named |= {f"{key}[{at}]": each for at, each in enumerate(record[key])}
        elif not _is_left_out(key, record[key]):
            named[key] = record[key]
    if not named:
        raise DamagedError("missing-key", f"it has nothing under {' or '.join(keys)}")
    return named


def of_archive(record: dict[Any, Any]) -> Parts:
    if (inner := next((key for key in _PICKLED if key in record), None)) is None:
        if "input_ids" in record:
            raise OnlyTokensError(certain=not _has_unknown_tensors(record, ["input_ids"]))
        raise NotStatesError
    layout, finals = _PICKLED[inner]
    named = _named_states(record, [key for key in (inner, *finals) if key in record])
    blocks = {name: _block(name, value) for name, value in named.items()}
    *_, (last_name, last) = blocks.items()
    for name, block in blocks.items():
        if block.shape[0] != last.shape[0]:
            rows = f"{name} has {block.shape[0]} rows, and {last_name} {last.shape[0]}"
            raise DamagedError("row-count", rows, certain=min(block.shape[0], last.shape[0]) != 1)
        if block.shape[1] % last.shape[1] or block.dtype != last.dtype:
            raise CannotTellError(f"its {name} and {last_name} differ in dtype or width")
    states = [block.split(last.shape[1]) for block in blocks.values()]
    ids = _tensor("input_ids", record["input_ids"]).unbatched(1) if "input_ids" in record else None
    unknown = _has_unknown_tensors(record, (inner, *finals, "input_ids"))
    return Parts(layout, states, ids, has_unknown_tensors=unknown, **_masks(record))
