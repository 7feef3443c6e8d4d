"""Puts the virtual GPU in place in this process."""

import functools
import os

from . import build_products, imports
from .environment import ACTIVE_VARIABLE
from .replacing import when_imported


@functools.cache
def is_active() -> bool:
    """Return True if this process was started with the virtual GPU's environment variables."""
    return ACTIVE_VARIABLE in os.environ


def install() -> None:
    """Import torch, and replace its CUDA driver and kernels. A second call does nothing.

    Call it before anything imports vLLM or defines a Triton kernel.
    """
    import torch  # noqa: F401  (After `install_on_import`, this has installed it.)

    _install()


@functools.cache
def _install() -> None:
    imports.install()
    # Dynamo keys its handlers on the original functions, so it has to see them first.
    import torch._dynamo  # noqa: F401

    from . import cuda, kernels, triton, vllm

    cuda.install()
    kernels.install()
    vllm.install()
    triton.install()


def install_on_import() -> None:
    """Install the virtual GPU when torch is imported, so that a script can set variables first."""
    build_products.install()
    when_imported("torch", optional=True)(lambda torch: _install())


def platform_plugin() -> str:
    """vLLM's platform plugin hook. Left alone, vLLM would look for a GPU through NVML."""
    install()
    return "vllm.platforms.cuda.NonNvmlCudaPlatform"
