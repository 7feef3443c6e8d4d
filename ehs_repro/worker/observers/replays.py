"""Reports which batches replay a CUDA graph."""

from typing import Any

import torch

from ...formats.events import Replayed
from ...virtual_gpu import Role, around, declare_role
from ..compat.hooks import Worker
from ..process.event_log import emit

declare_role(__file__, Role.RELAY)


def watch_replays(worker: Worker) -> None:
    """Emit one `Replayed` event for each batch that replays a graph, except dummy batches."""
    last = -1

    @around(torch.cuda.CUDAGraph, "replay")
    def noting_replay(replay: Any, graph: Any) -> None:
        nonlocal last
        if worker.batch != last and not worker.is_idling:
            last = worker.batch
            emit(Replayed(batch=last))
        replay(graph)
