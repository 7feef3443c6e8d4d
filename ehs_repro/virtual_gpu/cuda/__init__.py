"""What torch would ask of the CUDA driver and of its own CUDA kernels.

A device tensor is a real CUDA tensor to torch, whose pointer is to host memory. Torch
dispatches it as it would on a GPU, and only the last step, the kernel, is ours.
"""

from ..origins import Role, declare_role
from . import collectives, device, graphs, inductor, operators, pinned, streams

declare_role(__file__, Role.DEVICE, Role.OVERHEAD)


def install() -> None:
    for part in (device, streams, pinned, operators, graphs, collectives, inductor):
        part.install()
