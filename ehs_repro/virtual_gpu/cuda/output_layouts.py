"""Finds the shape, strides and dtype of an operator's result without computing the result."""

from collections.abc import Callable
from typing import Any

import torch

_META = torch.device("meta")


def _signature(value: Any) -> Any:
    """Return a hashable key for an operator's argument, or for a nested list of arguments.

    A tensor is represented by its shape, strides and dtype, and anything else by its type and
    value.
    """
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    # The type is part of the key: 1, 1.0 and True are equal, but give different result dtypes.
    return (type(value), value)


def _without_data(value: Any) -> Any:
    """Return `value` with its tensors and devices moved to "meta", and generators set to None."""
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
    """Run `compute` on meta copies of `args` and `kwargs`, and return its meta result.

    `known` caches the results by argument layout. The cache matters because many meta kernels are
    slow Python code, and every layer of a model makes the same calls.
    """
    key = (_signature((args, *kwargs.items())), torch.get_default_dtype())
    if key not in known:
        named = {name: _without_data(value) for name, value in kwargs.items()}
        known[key] = compute(*_without_data(args), **named)
    return known[key]
