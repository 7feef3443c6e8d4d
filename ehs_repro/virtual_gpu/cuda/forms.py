"""The shape, strides and type of an operator's result, found without computing it."""

from collections.abc import Callable
from typing import Any

import torch

_META = torch.device("meta")


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    return (type(value), value)  # 1, 1.0 and True are equal, and promote differently.


def _without_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    if isinstance(value, (list, tuple)):
        return [*map(_without_data, value)]
    if isinstance(value, torch.device):
        return _META
    return None if isinstance(value, torch.Generator) else value


def of_result(
    compute: Callable[..., Any], args: Any, kwargs: dict[str, Any], known: dict[Any, Any]
) -> Any:
    """Meta tensors. Many meta kernels are slow Python, and every layer asks the same."""
    key = (_signature((args, *kwargs.items())), torch.get_default_dtype())
    if key not in known:
        named = {name: _without_data(value) for name, value in kwargs.items()}
        known[key] = compute(*_without_data(args), **named)
    return known[key]
