"""Helpers for patches, which plant a fault or make a fix."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu.replacing import around
from .compat.registry import has as has_architecture
from .compat.registry import model_class
from .compat.storage import connector_class, connector_module, extraction_module

__all__ = [
    "alter_rows",
    "around",
    "around_save",
    "connector",
    "extraction_module",
    "has_architecture",
    "model_class",
    "rewrite",
]


def alter_rows(alter: Callable[[torch.Tensor], None]) -> None:
    """Let `alter` change a copy of each batch, [rows, layers, hidden], before it is cached."""

    @around(extraction_module(), "basic_cache")
    def write_altered(write: Any, rows: torch.Tensor, *rest: torch.Tensor) -> None:
        altered = rows.clone()
        alter(altered)
        write(altered, *rest)


def connector() -> Any:
    """The class of vLLM's own connector."""
    return connector_class()


def around_save(wrapper: Callable[..., None]) -> None:
    """`wrapper(save, tensors, path)` takes the place of the connector's write to a file."""
    module = connector_module()
    around(module if hasattr(module, "save_file") else module.safetensors.torch, "save_file")(
        wrapper
    )


def rewrite(owner: Any, name: str, edits: dict[str, str]) -> None:
    """Edit the source of the function `owner.name`. Each old text must be there exactly once."""
    function = getattr(owner, name)
    while hasattr(function, "original"):  # An earlier patch has put something `around` it.
        function = function.original
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    source = textwrap.dedent("".join(lines))
    for old, new in edits.items():
        if source.count(old) != 1:
            raise ValueError(f"{function.__qualname__} has {old!r} {source.count(old)} times")
        source = source.replace(old, new)
    module = compile("\n" * (first - 1) + source, function.__code__.co_filename, "exec")
    function.__code__ = next(c for c in module.co_consts if getattr(c, "co_name", "") == name)
