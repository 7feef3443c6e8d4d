"""Helpers for patches, which plant a fault or make a fix."""

import inspect
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ..virtual_gpu.replacing import around, returning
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
    "rewrite_sparse_decoder",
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
    function = getattr(owner, name)
    while hasattr(function, "original"):  # An earlier patch has put something `around` it.
        function = function.original
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)  # As in its file, whatever was edited since.
    source = vars(function).get("edited_source") or textwrap.dedent("".join(lines))
    for old, new in edits.items():
        if source.count(old) != 1:
            raise ValueError(f"{function.__qualname__} has {old!r} {source.count(old)} times")
        source = source.replace(old, new)
    # Inside a function that has its free names, such as the `__class__` that super() needs.
    outer = f"def outer({', '.join(function.__code__.co_freevars)}):" + "\n" * max(first - 1, 1)
    module = compile(outer + textwrap.indent(source, " "), function.__code__.co_filename, "exec")
    inner = next(c for c in module.co_consts if hasattr(c, "co_consts")).co_consts
    function.__code__ = next(c for c in inner if getattr(c, "co_name", "") == name)
    function.edited_source = source


def rewrite_sparse_decoder(old: str, new: str) -> None:
    """That of DeepSeek V3.2 and GLM-5. In `new`, {stream} is its residual stream, whole.

    Its layers leave each rank with a part of the MLP's output, unless the ranks split the tokens.
    """
    from vllm.distributed import tensor_model_parallel_all_reduce

    decoder = model_class("GlmMoeDsaForCausalLM").model_cls
    vars(sys.modules[decoder.__module__]).setdefault(
        "tensor_model_parallel_all_reduce", tensor_model_parallel_all_reduce
    )
    is_whole = "getattr(self, 'use_sequence_parallel', False) or len(residual) < len(positions)"
    output = f"hidden_states if {is_whole} else tensor_model_parallel_all_reduce(hidden_states)"
    rewrite(decoder, "forward", {old: new.format(stream=f"residual + ({output})")})
