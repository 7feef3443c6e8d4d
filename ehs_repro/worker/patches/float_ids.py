"""Fault: save the token ids as floats."""

from typing import Any

from ehs_repro.worker.planting import around_save


@around_save
def corrupt(save: Any, tensors: dict[str, Any], path: str) -> None:
    save(tensors | {"token_ids": tensors["token_ids"].float()}, path)
