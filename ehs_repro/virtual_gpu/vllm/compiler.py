"""Decides how much of vLLM's compilation pipeline runs.

vLLM always chooses the same defaults as with Inductor, and traces, splits and captures the model.
If `runs_compiler_passes()`, each piece then goes through AOTAutograd, Inductor's graph passes and
vLLM's own passes. Otherwise the traced graph runs as it is, which starts several times faster.
"""

from types import ModuleType
from typing import Any

from ..environment import runs_compiler_passes
from ..errors import NoStandInError
from ..paths_taken import denied
from ..replacing import IfPresent, around, replace, returning, when_imported


def _generate_no_code(backends: ModuleType) -> None:
    @around(backends, "make_compiler")
    def choose(make: Any, config: Any, **options: Any) -> Any:
        if config.backend != "inductor":
            return make(config, **options)
        if config.use_inductor_graph_partition:
            raise NoStandInError.naming("the setting use_inductor_graph_partition")
        denied("the kernels that Inductor generates")
        if not runs_compiler_passes():
            denied("AOTAutograd and the fusion passes")
            return backends.EagerAdaptor()
        return make(config, **options)

    if not runs_compiler_passes():
        replace(backends.VllmBackend, configure_post_pass=returning(None))


def install() -> None:
    when_imported("vllm.compilation.backends")(_generate_no_code)
    # This only moves Inductor's one-time set-up to an earlier point.
    when_imported("vllm.compilation.compiler_interface")(
        lambda module: replace(module, trigger_inductor_lazy_init=IfPresent(returning(None)))
    )
