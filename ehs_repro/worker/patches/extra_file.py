"""Fault: make the connector leave an extra .part copy next to each saved file."""

from typing import Any

from ehs_repro.worker.planting import around_save


@around_save
def corrupt(save: Any, tensors: dict[str, Any], path: str) -> None:
    for name in (f"{path}.part", path):
        save(tensors, name)
