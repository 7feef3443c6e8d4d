"""The part of the virtual GPU's API that needs torch. The package imports it on first use."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from .cuda import inductor
from .cuda.launches import launch_on_host
from .cuda.memory import host_view
from .cuda.operators import implement_on_cpu
from .cuda.race_checker import RaceChecker, hidden_from_race_checker
from .cuda.races.access_log import Race
from .environment import runs_compiler_passes
from .installing import install, is_active
from .replacing import around

__all__ = [
    "Race",
    "RaceChecker",
    "cpu_kernel",
    "hidden_from_race_checker",
    "hide_triton_from_tracers",
    "host_view",
    "launch_on_host",
    "prepare_compiler_passes",
    "prepare_triton_kernels",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def cpu_kernel(operator: str) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the virtual GPU's kernel for a torch operator.

    `operator` has the form `namespace::name`. The function gets the operator's arguments, with each
    CUDA tensor replaced by a CPU tensor that shares its bytes. Register it after the extension that
    defines the operator is loaded. Without the virtual GPU, the decorator does nothing.
    """

    def register(function: Function) -> Function:
        if is_active():
            install()
            implement_on_cpu(operator, function)
        return function

    return register


def hide_triton_from_tracers() -> None:
    """From now on, suspend any `sys.settrace` function while a Triton kernel runs.

    Interpreting a kernel makes so many Python calls that tracing them would be very slow.
    """
    from .triton import launcher

    @around(launcher, "run_grid")
    def run_untraced(run: Any, *arguments: Any) -> None:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            run(*arguments)
        finally:
            sys.settrace(tracer)


def prepare_compiler_passes() -> None:
    """If vLLM's fusion passes will run, set up Inductor now, for forked processes to inherit."""
    if runs_compiler_passes():
        inductor.set_up_once()


def prepare_triton_kernels(modules: Iterable[ModuleType], cache: Path) -> None:
    """Parse the Triton kernels of `modules` now, so that forked processes inherit the result.

    Kernels that are parsed later are shared between those processes through the folder `cache`.
    """
    from .triton import sources
    from .triton.direct import calls

    sources.shared_folder = cache
    for kernel in [value for module in modules for value in vars(module).values()]:
        if type(kernel).__name__ == "InterpretedFunction":
            calls.rewritten(kernel.fn)
