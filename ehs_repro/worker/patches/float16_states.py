"""Fault: save the hidden states as float16, whatever the model's dtype."""

from typing import Any

from ehs_repro.worker.planting import around_save


@around_save
def corrupt(save: Any, tensors: dict[str, Any], path: str) -> None:
    save(tensors | {"hidden_states": tensors["hidden_states"].half()}, path)
