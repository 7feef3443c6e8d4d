"""`torch.compile` still traces, but the traced graph runs as it is: no code is generated."""

import torch

from ..replacing import replace


def install() -> None:
    replace(
        torch._TorchCompileInductorWrapper,
        __call__=lambda self, graph, *args, **kwargs: graph.forward,
    )
