"""Installs the virtual GPU in the current process."""

import functools
import gc
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from . import build_products, imports
from .environment import ACTIVE_VARIABLE, has_kernel_libraries
from .fast_paths import uses_fast_path
from .replacing import when_imported


@functools.cache
def is_active() -> bool:
    """Return True if this process was started with the virtual GPU's environment variables."""
    return ACTIVE_VARIABLE in os.environ


def install() -> None:
    """Import torch, and replace its CUDA driver calls and kernels. A second call does nothing.

    Call this before anything imports vLLM or defines a Triton kernel.
    """
    # If `install_on_import` was called earlier, this import already runs `_install`.
    import torch  # noqa: F401

    _install()


@functools.cache
def _install() -> None:
    imports.install()
    # Dynamo looks up its handlers by torch's original function objects, so it must be imported
    # before those functions are replaced.
    import torch._dynamo  # noqa: F401

    from . import cuda, kernels, triton, vllm

    cuda.install()
    kernels.install()
    vllm.install()
    triton.install()


class _InstallBeforeFlashInfer(importlib.abc.MetaPathFinder):
    """An import hook for a script that imports FlashInfer before torch.

    The real package would otherwise start to load, before the virtual GPU can provide its own.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "flashinfer" or "torch" in sys.modules:
            return None
        install()
        return importlib.util.find_spec(name)


def install_on_import() -> None:
    """Install the virtual GPU when torch is imported, and not now.

    A script can then still set environment variables before torch reads them. This also lets a vLLM
    checkout that was never built import its compiled files from the installed wheel.
    """
    if uses_fast_path("gc"):
        # Importing vLLM creates millions of objects and almost no garbage. At the default threshold
        # of 700 new objects, the garbage collector would scan them many times over.
        gc.set_threshold(100_000)
    build_products.install()
    if has_kernel_libraries():
        sys.meta_path.insert(0, _InstallBeforeFlashInfer())
    when_imported("torch", optional=True)(lambda torch: _install())


def platform_plugin() -> str:
    """Install the virtual GPU, and return the name of the platform class that vLLM should use.

    vLLM calls this as a platform plugin. Without it, vLLM would look for a GPU through NVML.
    """
    install()
    return "vllm.platforms.cuda.NonNvmlCudaPlatform"
