"""Identifies the hidden states, token ids and masks among the tensors that each tool saves."""

from collections.abc import Collection
from typing import Any

from .sample import (
    FLOATS,
    CannotJudgeError,
    DamagedError,
    NotStatesError,
    OnlyTokensError,
    Parts,
    StoredTensor,
)

_NON_FLOAT_DTYPES = ("I32", "I64", "BOOL")
# The layouts of torch.save files. Each key names the tensor that holds the inner layers,
# concatenated. Its value is the layout's name, and the keys under which the final state may be
# saved. The first entry whose key is in the file is used.
_TORCH_LAYOUTS = {
    "aux_hidden_state": ("specforge", ["hidden_state"]),
    "aux_hidden_states": ("modelopt", ["hidden_states"]),
    # Used by TorchSpec, and by SpecForge for DSpark and DFlash. DFlash files have no final state.
    "hidden_states": ("flat", ["last_hidden_states", "target_last_hidden_states"]),
    "hidden_state": ("specforge", ["target"]),  # Also the earliest layout of speculators.
}
_MASKS = ("loss_mask", "attention_mask")
_MAY_BE_NONE = ("aux_hidden_state", "aux_hidden_states", "last_hidden_states")


def _validate_states(name: str, states: StoredTensor, rank: int) -> StoredTensor:
    """Return `states`, or raise unless it is a float tensor with `rank` dimensions."""
    if states.dtype not in (*FLOATS, *_NON_FLOAT_DTYPES):
        raise CannotJudgeError(f"its {name} tensor has the unknown dtype {states.dtype:.40}")
    if len(states.shape) != rank or states.dtype not in FLOATS or 0 in states.shape[1:]:
        # Another tool may save one layer, a batch or quantized states under the same key.
        detail = (
            f"{name} has the dtype {states.dtype} and the shape {[*states.shape]}, "
            f"but should be a non-empty float tensor with {rank} dimensions"
        )
        raise DamagedError("bad-shape", detail, certain=False)
    return states


def _has_unknown_tensors(record: dict[Any, Any], known: Collection[str]) -> bool:
    """Return True if a file's dictionary, `record`, has a tensor or list under an unexpected key.

    The expected keys are those in `known`, "loss_mask" and "attention_mask".
    """
    return any(
        isinstance(value, (StoredTensor, list, tuple)) and key not in (*known, *_MASKS)
        for key, value in record.items()
    )


def _masks(record: dict[Any, Any]) -> dict[str, Any]:
    return {
        key: record[key].unbatched(1) for key in _MASKS if isinstance(record.get(key), StoredTensor)
    }


def parts_of_safetensors(tensors: dict[str, StoredTensor]) -> Parts:
    """Identify the hidden states, token ids and masks among the tensors of a safetensors file.

    vLLM and the speculators library write such files. The fp8 files of speculators also have a
    scale for each token.
    """
    unknown = _has_unknown_tensors(tensors, ("hidden_states", "hidden_states_scales", "token_ids"))
    if "hidden_states" not in tensors:
        raise OnlyTokensError(certain=not unknown)
    states = _validate_states("hidden_states", tensors["hidden_states"], 3)
    if scales := tensors.get("hidden_states_scales"):
        if (
            scales.dtype not in FLOATS
            or scales.shape[1:] not in ((), (1,), (1, 1))
            or not scales.shape
        ):
            raise CannotJudgeError(
                f"its fp8 scales have an unsupported dtype or shape: "
                f"{scales.dtype:.40} {[*scales.shape]}"
            )
        if scales.shape[0] != states.shape[0]:
            is_by_another_axis = scales.shape[0] in (1, *states.shape[1:])
            detail = f"it has {scales.shape[0]} fp8 scales for {states.shape[0]} rows"
            raise DamagedError("bad-scale", detail, certain=not is_by_another_axis)
    ids = tensors.get("token_ids")
    return Parts(
        "safetensors", [states], ids, scales, has_unknown_tensors=unknown, **_masks(tensors)
    )


def _tensor(name: str, value: Any) -> StoredTensor:
    if value is None:
        raise DamagedError("missing-key", f"its {name} is None")
    if not isinstance(value, StoredTensor):
        raise CannotJudgeError(f"its {name} is not a tensor")
    return value


def _block(name: str, value: Any) -> StoredTensor:
    """Return `value` as a [tokens, width] float tensor, without any batch dimension of size 1."""
    block = _tensor(name, value).unbatched(2)
    if len(block.shape) > 2:
        raise CannotJudgeError(
            f"its {name} has the shape {[*block.shape]}, which no supported tool saves"
        )
    return _validate_states(name, block, 2)


def _is_omitted(name: str, value: Any) -> bool:
    """Return True if `value`, saved under the key `name`, only stands for "no layers were saved".

    Some tools save None or an empty tensor when none of the layers that belong under a key was
    requested. That is accepted only for the keys in `_MAY_BE_NONE`.
    """
    is_empty = isinstance(value, StoredTensor) and 0 in value.shape[-1:]
    return name in _MAY_BE_NONE and (value is None or is_empty)


def _named_states(record: dict[Any, Any], keys: list[str]) -> dict[str, Any]:
    """Return the hidden-state tensors under `keys` in a file's saved dictionary, `record`, by name.

    Older files from the speculators library hold a list with a tensor for each layer. Its items are
    named `key[0]`, `key[1]` and so on. Raises DamagedError if there is no tensor at all.
    """
    named: dict[str, Any] = {}
    for key in keys:
        if isinstance(record[key], (list, tuple)):
            named |= {f"{key}[{at}]": each for at, each in enumerate(record[key])}
        elif not _is_omitted(key, record[key]):
            named[key] = record[key]
    if not named:
        raise DamagedError(
            "missing-key", f"it has no hidden states under the key {' or '.join(keys)}"
        )
    return named


def parts_of_archive(record: dict[Any, Any]) -> Parts:
    """Identify the hidden states, token ids and masks in the dictionary of a `torch.save` file.

    The keys show which tool wrote the file. Raises NotStatesError if it holds other data,
    DamagedError if a tensor is missing or has the wrong shape, and CannotJudgeError if its layout
    is not supported.
    """
    if (inner := next((key for key in _TORCH_LAYOUTS if key in record), None)) is None:
        if "input_ids" in record:
            raise OnlyTokensError(certain=not _has_unknown_tensors(record, ["input_ids"]))
        raise NotStatesError
    layout, finals = _TORCH_LAYOUTS[inner]
    named = _named_states(record, [key for key in (inner, *finals) if key in record])
    blocks = {name: _block(name, value) for name, value in named.items()}
    *_, (last_name, last) = blocks.items()
    for name, block in blocks.items():
        if block.shape[0] != last.shape[0]:
            rows = f"{name} has {block.shape[0]} rows, but {last_name} has {last.shape[0]}"
            raise DamagedError("row-count", rows, certain=min(block.shape[0], last.shape[0]) != 1)
        if block.shape[1] % last.shape[1] or block.dtype != last.dtype:
            raise CannotJudgeError(f"its {name} and {last_name} differ in dtype or hidden size")
    states = [block.split(last.shape[1]) for block in blocks.values()]
    ids = _tensor("input_ids", record["input_ids"]).unbatched(1) if "input_ids" in record else None
    unknown = _has_unknown_tensors(record, (inner, *finals, "input_ids"))
    return Parts(layout, states, ids, has_unknown_tensors=unknown, **_masks(record))
