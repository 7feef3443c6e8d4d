"""Replaces Inductor's code generation: the graph that it would compile runs operator by operator.

A plain `torch.compile` runs the graph that Dynamo traced. A caller of `compile_fx`, such as vLLM,
gets AOTAutograd and all of Inductor's graph passes first. Those passes decide which operators write
in place, and so which tensors are overwritten.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..replacing import around, replace


def _apply_post_grad_passes(graph: Any, inputs: Any, **options: Any) -> Callable[[list[Any]], Any]:
    """Transform an AOTAutograd graph as Inductor does, and return a function that runs it."""
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=options["is_inference"])
    graph.recompile()

    def run(arguments: list[Any]) -> Any:
        # AOTAutograd expects a compiled graph to take over the list's references.
        taken = [*arguments]
        arguments.clear()
        return graph.forward(*taken)

    vars(run)["_boxed_call"] = True
    return run


@functools.cache
def run_passes_without_generating_code() -> None:
    """Make `compile_fx` stop after its graph passes. This imports Inductor, which is slow."""
    from torch._inductor import compile_fx, config

    @around(compile_fx, "compile_fx")
    def without_code(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{"inner_compile": _apply_post_grad_passes} | kwargs)

    config.compile_threads = 1
    # Inductor decides whether to pad a matmul by timing it on the GPU.
    config.shape_padding = False


def install() -> None:
    replace(
        torch._TorchCompileInductorWrapper,
        __call__=lambda self, graph, *args, **kwargs: graph.forward,
    )
