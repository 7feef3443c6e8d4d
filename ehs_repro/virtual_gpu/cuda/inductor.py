"""Disables Inductor. `torch.compile` still traces, and the traced graph then runs eagerly."""

import torch

from ..replacing import replace


def install() -> None:
    replace(
        torch._TorchCompileInductorWrapper,
        __call__=lambda self, graph, *args, **kwargs: graph.forward,
    )
