"""Finds the shape, strides and dtype of an operator's result without computing the result."""

from collections.abc import Callable
from typing import Any

import torch

_META = torch.device("meta")


def _signature(value: Any) -> Any:
    """Return a hashable key for everything in `value` that can affect the result's layout."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    # The type is part of the key: 1, 1.0 and True are equal, but give different result dtypes.
    return (type(value), value)


def _without_data(value: Any) -> Any:
    """Return `value` with its tensors and devices moved to the meta device, and no generators."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    if isinstance(value, (list, tuple)):
        return [*map(_without_data, value)]
    if isinstance(value, torch.device):
        return _META
    return None if isinstance(value, torch.Generator) else value


def meta_result(
    compute: Callable[..., Any], args: Any, kwargs: dict[str, Any], known: dict[Any, Any]
) -> Any:
    """Run `compute` on meta tensors and return its result, using `known` as a cache.

    The cache matters because many meta kernels are slow Python code, and every layer of a model
    makes the same calls.
    """
    key = (_signature((args, *kwargs.items())), torch.get_default_dtype())
    if key not in known:
        named = {name: _without_data(value) for name, value in kwargs.items()}
        known[key] = compute(*_without_data(args), **named)
    return known[key]
