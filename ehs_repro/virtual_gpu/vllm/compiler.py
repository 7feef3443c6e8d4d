"""Turns off Inductor's code generation in vLLM's compilation pipeline.

vLLM still chooses the same defaults as with Inductor, and still traces, splits and captures the
model. Its fusion passes are skipped too, because they rewrite the graph to call compiled kernels.
"""

from types import ModuleType
from typing import Any

from ..errors import NoStandInError
from ..replacing import IfPresent, around, replace, returning, when_imported


def _generate_no_code(backends: ModuleType) -> None:
    @around(backends, "make_compiler")
    def choose(make: Any, config: Any, **options: Any) -> Any:
        if config.backend != "inductor":
            return make(config, **options)
        if config.use_inductor_graph_partition:
            raise NoStandInError.naming("the setting use_inductor_graph_partition")
        return backends.EagerAdaptor()

    replace(backends.VllmBackend, configure_post_pass=returning(None))


def install() -> None:
    when_imported("vllm.compilation.backends")(_generate_no_code)
    when_imported("vllm.compilation.compiler_interface")(
        lambda module: replace(module, trigger_inductor_lazy_init=IfPresent(returning(None)))
    )
