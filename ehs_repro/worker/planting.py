"""Helpers for writing patches, which inject a fault into vLLM or fix one of its bugs."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu import around, returning
from .compat.registry import has as has_architecture
from .compat.registry import model_class
from .compat.storage import around_save, cache_write_name, connector_class, extraction_module
from .patching.live_edits import innermost, set_source

__all__ = [
    "alter_rows",
    "around",
    "around_cache_write",
    "around_save",
    "connector",
    "extraction_module",
    "has_architecture",
    "model_class",
    "rewrite",
    "skip_the_wait_for_the_drafter",
]


def alter_rows(alter: Callable[[torch.Tensor], None]) -> None:
    """Call `alter` on each batch of hidden states before vLLM writes it to the cache.

    `alter` modifies its argument in place. The argument is a copy of the batch, with the shape
    [rows, layers, hidden].
    """

    @around_cache_write
    def write_altered(write: Any, rows: torch.Tensor, *rest: torch.Tensor) -> None:
        altered = rows.clone()
        alter(altered)
        write(altered, *rest)


def around_cache_write(wrapper: Callable[..., None]) -> None:
    """Replace the write to the hidden-state cache with `wrapper(write, rows, cache, slots)`."""
    around(extraction_module(), cache_write_name())(wrapper)


def connector() -> Any:
    """Return the class of vLLM's built-in connector, ExampleHiddenStatesConnector."""
    return connector_class()


def skip_the_wait_for_the_drafter() -> None:
    """Make `AsyncOutput.wait_for_stream` do nothing, in the releases that have that method.

    The method makes a step's output wait for the drafter's CUDA stream, which makes the connector's
    own stream wait redundant. A patch that removes the connector's wait to inject a race must
    therefore call this too, or the patch has no effect.
    """
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    around(AsyncOutput, "wait_for_stream", optional=True)(returning(None))


def rewrite(owner: Any, name: str, edits: dict[str, str]) -> None:
    """Edit the source of the function `owner.name`, and recompile the function in place.

    `edits` maps old text to new text. Each old text must occur exactly once, or ValueError is
    raised.
    """
    function = innermost(getattr(owner, name))
    source = vars(function).get("edited_source") or textwrap.dedent(inspect.getsource(function))
    for old, new in edits.items():
        if source.count(old) != 1:
            raise ValueError(
                f"{function.__qualname__} contains {old!r} {source.count(old)} times, "
                "but the text to replace must occur exactly once"
            )
        source = source.replace(old, new)
    set_source(function, source)
