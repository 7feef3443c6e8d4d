"""Fault: replace the second half of each saved vector with a copy of the first half."""

from typing import Any

from ehs_repro.worker.planting import around_save


@around_save
def corrupt(save: Any, tensors: dict[str, Any], path: str) -> None:
    first, _ = tensors["hidden_states"].chunk(2, dim=-1)
    save(tensors | {"hidden_states": first.repeat(1, 1, 2)}, path)
