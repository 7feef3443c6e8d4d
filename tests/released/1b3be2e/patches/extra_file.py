"""Fault: a scratch copy stays behind beside each file."""

from typing import Any

from ehs_repro.worker.planting import around_save


@around_save
def spoil(save: Any, tensors: dict[str, Any], path: str) -> None:
    for name in (f"{path}.part", path):
        save(tensors, name)
