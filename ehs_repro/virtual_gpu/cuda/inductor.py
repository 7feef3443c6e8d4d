"""Replaces Inductor's code generation: the graph that it would compile runs operator by operator.

A plain `torch.compile` runs the graph that Dynamo traced. A caller of `compile_fx`, such as vLLM,
gets AOTAutograd and all of Inductor's graph passes first. Those passes decide which operators write
in place, and so which tensors are overwritten.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..replacing import around, replace, returning, when_imported
from . import device


def _apply_post_grad_passes(graph: Any, inputs: Any, **options: Any) -> Callable[[list[Any]], Any]:
    """Transform an AOTAutograd graph as Inductor does, and return a function that runs it."""
    from torch._inductor import compile_fx

    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        compile_fx._recursive_post_grad_passes(graph, is_inference=options["is_inference"])
    graph.recompile()

    def run(arguments: list[Any]) -> Any:
        # AOTAutograd expects a compiled graph to take over the list's references.
        taken = [*arguments]
        arguments.clear()
        return graph.forward(*taken)

    vars(run)["_boxed_call"] = True
    return run


def _stop_after_the_graph_passes(compile_fx: ModuleType) -> None:
    from torch._inductor import config

    @around(compile_fx, "compile_fx")
    def without_code(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{"inner_compile": _apply_post_grad_passes} | kwargs)

    config.compile_threads = 1
    # Inductor decides whether to pad a matmul by timing it on the GPU.
    config.shape_padding = False


def set_up_once() -> None:
    """Do Inductor's one-time set-up now, so that forked processes inherit it.

    Inductor hashes the source of torch and Triton for its cache keys, and traces its own patterns.
    """
    from torch._inductor import codecache
    from torch._inductor.fx_passes import joint_graph, post_grad

    codecache.CacheBase.get_system()
    codecache.torch_key()
    post_grad.lazy_init()
    takes_device = inspect.signature(joint_graph.lazy_init).parameters
    joint_graph.lazy_init(*[device.current()] if takes_device else [])
    # Inductor would trace the same patterns again for each rank's GPU.
    replace(joint_graph, lazy_init=returning(None))


def install() -> None:
    when_imported("torch._inductor.compile_fx")(_stop_after_the_graph_passes)
    replace(
        torch._TorchCompileInductorWrapper,
        __call__=lambda self, graph, *args, **kwargs: graph.forward,
    )
