"""CPU replacements for the CUDA driver calls and CUDA kernels that torch uses.

A tensor on the virtual GPU is a real CUDA tensor whose data pointer refers to host memory. Torch
dispatches operators on it exactly as on a GPU. Only the last step, the kernel, is replaced.
"""

from ..origins import Role, declare_role
from . import collectives, device, graphs, inductor, operators, pinned, runtime, streams

declare_role(__file__, Role.DEVICE, Role.OVERHEAD)


def install() -> None:
    for part in (device, streams, pinned, runtime, operators, graphs, collectives, inductor):
        part.install()
