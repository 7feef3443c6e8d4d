"""A CUDA device made of host memory, on which vLLM's GPU code path runs unchanged.

The entry point that names `activate` is not in this package's metadata. The runner
writes it into a temporary folder that only its own processes have on their path.
"""

import functools


@functools.cache
def install() -> None:
    """Replace torch's CUDA API. Call it before anything imports vLLM."""
    # Dynamo keys its handlers on the original functions, so it has to see them first.
    import torch._dynamo  # noqa: F401

    from . import graphs, kernels, memory, streams, triton_interpreter

    streams.install()
    memory.install()
    graphs.install()
    kernels.install()
    triton_interpreter.install()


def activate() -> str:
    """vLLM's platform plugin hook. It also reaches the processes that vLLM spawns."""
    install()
    return f"{__name__}.platform.VirtualPlatform"
