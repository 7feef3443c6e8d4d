"""Which tensors are the states in each tool's files."""

from .sample import FLOATS, CannotTellError, DamagedError, NotStatesError, Parts, Stored

_PLAINLY_NO_FLOATS = ("I32", "I64", "BOOL")
# The keys of the inner layers, side by side, and of the final state. The first that fits is taken.
_PICKLED = {
    "specforge": ("aux_hidden_state", "hidden_state"),
    "modelopt": ("aux_hidden_states", "hidden_states"),
    "torchspec": ("hidden_states", "last_hidden_states"),  # And SpecForge's DFlash, with no final.
}


def _check(name: str, states: Stored, rank: int) -> Stored:
    if states.dtype not in (*FLOATS, *_PLAINLY_NO_FLOATS):
        raise CannotTellError(f"its {name} are of the unknown dtype {states.dtype:.40}")
    if len(states.shape) != rank or states.dtype not in FLOATS or 0 in states.shape[1:]:
        raise DamagedError("bad-shape", f"{name} is {states.dtype} {[*states.shape]}")
    return states


def of_safetensors(tensors: dict[str, Stored]) -> Parts:
    """vLLM's and speculators', whose fp8 files have a scale for each token."""
    if "hidden_states" not in tensors:
        missing = "hidden_states" + (" or token_ids" if "token_ids" not in tensors else "")
        raise DamagedError("missing-key", f"it has no {missing}")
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
            raise DamagedError("bad-scale", f"{scales.shape[0]} scales for {states.shape[0]} rows")
    return Parts("safetensors", [states], tensors.get("token_ids"), scales)


def of_archive(tensors: dict[str, Stored]) -> Parts:
    layout = next((name for name, (inner, _) in _PICKLED.items() if inner in tensors), None)
    if layout is None and "hidden_state" not in tensors:
        raise NotStatesError
    keys = [key for key in _PICKLED[layout or "specforge"] if key in tensors]
    blocks = [_check(key, tensors[key].unbatched(2), 2) for key in keys]
    (rows, width), (last_rows, hidden) = blocks[0].shape, blocks[-1].shape
    if rows != last_rows:
        raise DamagedError("row-count", f"{keys[0]} has {rows} rows, and {keys[-1]} {last_rows}")
    if width % hidden or blocks[0].dtype != blocks[-1].dtype:
        raise CannotTellError(f"its {keys[0]} and {keys[-1]} differ in dtype or width")
    ids = tensors.get("input_ids")
    return Parts(
        layout or "specforge", [block.split(hidden) for block in blocks], ids and ids.unbatched(1)
    )
