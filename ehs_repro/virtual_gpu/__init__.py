"""An NVIDIA GPU made of host memory, on which vLLM's own CUDA platform runs unchanged.

The entry point that names `activate` is not in this package's metadata. The runner
writes it into a temporary folder that only its own processes have on their path.
"""

import functools

from . import imports


@functools.cache
def install() -> None:
    """Call it before anything imports vLLM or defines a Triton kernel."""
    imports.install()
    # Dynamo keys its handlers on the original functions, so it has to see them first.
    import torch._dynamo  # noqa: F401

    from . import cuda, kernels, triton, vllm

    cuda.install()
    kernels.install()
    vllm.install()
    triton.install()


def activate() -> str:
    """vLLM's platform plugin hook. Left alone, vLLM would look for a card through NVML."""
    install()
    return "vllm.platforms.cuda.NonNvmlCudaPlatform"
