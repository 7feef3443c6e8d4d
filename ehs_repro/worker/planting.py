"""Helpers for patches, which plant a fault or make a fix."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu import around, returning
from .compat.registry import has as has_architecture
from .compat.registry import model_class
from .compat.storage import connector_class, connector_module, extraction_module
from .patching.live_edits import innermost, set_source

__all__ = [
    "alter_rows",
    "around",
    "around_save",
    "connector",
    "extraction_module",
    "has_architecture",
    "model_class",
    "rewrite",
    "skip_the_wait_for_the_drafter",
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


def skip_the_wait_for_the_drafter() -> None:
    """Where a step's output waits for the drafter's writes, the connector's own wait is spare."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    around(AsyncOutput, "wait_for_stream", optional=True)(returning(None))


def rewrite(owner: Any, name: str, edits: dict[str, str]) -> None:
    """Edit the source of the function `owner.name`. Each old text must be there exactly once."""
    function = innermost(getattr(owner, name))
    source = vars(function).get("edited_source") or textwrap.dedent(inspect.getsource(function))
    for old, new in edits.items():
        if source.count(old) != 1:
            raise ValueError(f"{function.__qualname__} has {old!r} {source.count(old)} times")
        source = source.replace(old, new)
    set_source(function, source)
