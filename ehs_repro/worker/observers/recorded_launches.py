"""Copies a drafter's tensors to the CPU as they are computed, even inside CUDA graphs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...virtual_gpu import around


class Entry(NamedTuple):
    """A copy of one input or output tensor of the drafter, taken by `TensorRecorder`.

    `label` says which tensor it is, such as "positions" or "logits". `is_replayed` is True if a
    CUDA graph replay computed it.
    """

    label: str
    values: Tensor
    is_replayed: bool = False


class TensorRecorder:
    """Collects a CPU copy of each tensor passed to `note`, between `start` and `stop`.

    No Python code runs while a CUDA graph is replayed. During capture, the recorder therefore adds
    a copy operation to the graph, and it reads that copy after each replay.
    """

    def __init__(self) -> None:
        self._entries: list[Entry] | None = None
        self._graph_entries: list[Entry] = []

        @around(torch.cuda.CUDAGraph, "capture_begin")
        def begin(capture_begin: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._graph_entries = vars(graph)["recorded_entries"] = []
            return capture_begin(graph, *args, **kwargs)

        @around(torch.cuda.CUDAGraph, "replay")
        def read_after(replay: Any, graph: Any) -> None:
            replay(graph)
            for label, values, _ in vars(graph).get("recorded_entries", ()):
                self._keep(label, values, is_replayed=True)

    def note(self, label: str, values: Tensor | None) -> None:
        """Record a CPU copy of `values` under `label`, if the recorder has been started.

        During CUDA graph capture nothing is recorded yet. A copy is recorded on each replay of that
        graph instead.
        """
        if values is None:
            return
        if torch.cuda.is_current_stream_capturing():
            self._graph_entries.append(Entry(label, values.clone()))
        else:
            self._keep(label, values)

    def _keep(self, label: str, values: Tensor, is_replayed: bool = False) -> None:
        if self._entries is not None:
            self._entries.append(Entry(label, values.to("cpu", copy=True), is_replayed))

    def start(self) -> None:
        self._entries = []

    def stop(self) -> list[Entry]:
        """Stop collecting, and return the tensor copies made since `start`, in order."""
        entries, self._entries = self._entries or [], None
        return entries
