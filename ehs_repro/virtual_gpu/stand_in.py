"""Helpers for putting stand-ins in place."""

from collections.abc import Callable
from typing import Any


def replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def returning(value: object) -> Callable[..., Any]:
    """A new function each time: Dynamo refuses one object under two torch names."""
    return lambda *args, **kwargs: value
