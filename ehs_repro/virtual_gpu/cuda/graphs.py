"""CUDA graphs: a capture records kernel launches, and a replay runs them on the same addresses.

As in CUDA, a capture computes nothing, addresses and scalars are frozen at capture, host code does
not run again at replay, and graphs with the same pool share memory. Unlike in CUDA, dependencies
between launches are not modelled: a replay runs them in the order in which they were recorded.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import CaptureError
from ..replacing import replace, returning
from ..stubs import Stub
from . import streams
from .launches import as_kernel, run
from .memory import Pool

_handles = itertools.count(1)
_pools: "weakref.WeakValueDictionary[Any, Pool]" = weakref.WeakValueDictionary()
_capture_stream = streams.Stream()


def _pool_handle() -> tuple[int, int]:
    return (0, next(_handles))


@as_kernel
def _replay_launches(recorded_launches: list[Any]) -> None:
    with torch.inference_mode():
        for kernel, site in recorded_launches:
            run(kernel, site)


class Graph(Stub):
    """Replaces torch.cuda.CUDAGraph. A capture stores kernel launches, and `replay` runs them."""

    stands_for = "torch.cuda.CUDAGraph"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._capture: streams.Capture | None = None

    def capture_begin(self, pool: Any = None, *args: Any, **kwargs: Any) -> None:
        stream = streams.current_stream()
        if stream is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.capture:
            raise CaptureError("beginning another capture on the same stream")
        self._handle = pool or _pool_handle()
        self._capture = streams.Capture(_pools.setdefault(self._handle, Pool()))
        self._capture.join(stream)

    def capture_end(self) -> None:
        assert self._capture, "capture_end() was called without capture_begin()"
        self._capture.end()

    def replay(self) -> None:
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        recorded_launches = self._capture.recorded_launches
        if outer := streams.current_stream().capture:
            outer.recorded_launches += recorded_launches
        else:
            _replay_launches(recorded_launches)

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return self._handle

    instantiate = register_generator_state = returning(None)


@contextlib.contextmanager
def _capturing(
    cuda_graph: Graph, pool: Any = None, stream: Any = None, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Capture the launches of the `with` body into `cuda_graph`, as `torch.cuda.graph` does.

    If the body raises, the capture is ended and discarded.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or _capture_stream):
        cuda_graph.capture_begin(pool)
        try:
            yield
        except BaseException:
            cuda_graph.capture_end()
            cuda_graph.reset()
            raise
        cuda_graph.capture_end()


def install() -> None:
    for module in (torch.cuda, torch.cuda.graphs):
        replace(
            module,
            CUDAGraph=Graph,
            graph=_capturing,
            graph_pool_handle=_pool_handle,
            is_current_stream_capturing=lambda: streams.current_stream().is_capturing(),
        )
