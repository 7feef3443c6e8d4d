"""Copies of tensors in the order in which they are computed, whether in a graph or not."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...virtual_gpu import around


class Entry(NamedTuple):
    label: str
    values: Tensor
    is_replayed: bool = False


class Tape:
    """No Python runs in a replay. So a graph is given a copy to make, which is read after it."""

    def __init__(self) -> None:
        self._entries: list[Entry] | None = None
        self._of_the_graph: list[Entry] = []

        @around(torch.cuda.CUDAGraph, "capture_begin")
        def begin(capture_begin: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._of_the_graph = vars(graph)["taped"] = []
            return capture_begin(graph, *args, **kwargs)

        @around(torch.cuda.CUDAGraph, "replay")
        def read_after(replay: Any, graph: Any) -> None:
            replay(graph)
            for label, values, _ in vars(graph).get("taped", ()):
                self._keep(label, values, is_replayed=True)

    def note(self, label: str, values: Tensor | None) -> None:
        if values is None:
            return
        if torch.cuda.is_current_stream_capturing():
            self._of_the_graph.append(Entry(label, values.clone()))
        else:
            self._keep(label, values)

    def _keep(self, label: str, values: Tensor, is_replayed: bool = False) -> None:
        if self._entries is not None:
            self._entries.append(Entry(label, values.to("cpu", copy=True), is_replayed))

    def start(self) -> None:
        self._entries = []

    def stop(self) -> list[Entry]:
        entries, self._entries = self._entries or [], None
        return entries
