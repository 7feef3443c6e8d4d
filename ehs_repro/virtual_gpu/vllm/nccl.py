"""Replaces vLLM's NCCL binding with gloo. vLLM's executors and process groups are unchanged.

As with NCCL, each collective is one kernel launch, so a CUDA graph can replay it. Grouped sends and
receives run one by one. vLLM's own collectives over memory shared between GPUs are off.
"""

import os
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cuda.collectives import all_reduced, merge_stream_clocks
from ..cuda.launches import as_kernel, launch_on_host
from ..errors import NoStandInError
from ..paths_taken import denied
from ..replacing import replace, returning, when_imported
from ..stubs import Stub

_SUM = dist.ReduceOp.SUM
_WITHOUT_SHARED_MEMORY = {
    "VLLM_PP_TRANSPORT": "nccl",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
_launch = as_kernel(launch_on_host)


class Communicator(Stub):
    """Replaces vLLM's PyNcclCommunicator, and runs its collectives on a gloo process group."""

    stands_for = "PyNcclCommunicator"
    nccl_version = 0

    def __init__(self, group: Any, device: Any, library_path: str | None = None) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise NoStandInError.naming("NCCL without a torch.distributed process group")
        self.group, self.device = group, device
        self.rank, self.world_size = group.rank(), group.size()
        self.available, self.disabled = self.world_size > 1, self.world_size == 1
        if self.available:
            denied("vLLM's own collectives over memory that GPUs share")

    def all_reduce(
        self, source: Tensor, out: Any = None, op: Any = _SUM, stream: Any = None
    ) -> Any:
        def all_reduce(out: Tensor, source: Tensor) -> None:
            out.copy_(all_reduced(source, self.group, op))

        _launch(all_reduce, out := torch.empty_like(source) if out is None else out, source)
        return out

    def all_gatherv(
        self, out: Tensor, source: Tensor, sizes: Any = None, stream: Any = None
    ) -> None:
        def all_gather(out: Tensor, source: Tensor) -> None:
            merge_stream_clocks(self.group)
            parts = out.split(sizes) if sizes else out.view(self.world_size, -1)
            parts[self.rank].copy_(source.reshape(parts[self.rank].shape))
            for rank, part in enumerate(parts):
                dist.broadcast(part.view(torch.uint8), group=self.group, group_src=rank)

        _launch(all_gather, out, source)

    def reduce_scatterv(
        self, out: Tensor, source: Tensor, sizes: Any = None, op: Any = _SUM, stream: Any = None
    ) -> None:
        def reduce_scatter(out: Tensor, source: Tensor) -> None:
            total = all_reduced(source, self.group, op)
            parts = total.split(sizes) if sizes else total.view(self.world_size, -1)
            out.copy_(parts[self.rank].view(out.shape))

        _launch(reduce_scatter, out, source)

    def all_gather(self, out: Tensor, source: Tensor, stream: Any = None) -> None:
        self.all_gatherv(out, source)

    def reduce_scatter(
        self, out: Tensor, source: Tensor, op: Any = _SUM, stream: Any = None
    ) -> None:
        self.reduce_scatterv(out, source, None, op)

    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        _launch(dist.send, tensor, group=self.group, group_dst=dst)

    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        self._receive(dist.recv, tensor, src)

    def broadcast(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        self._receive(dist.broadcast, tensor, src)

    def _receive(self, collective: Any, tensor: Tensor, source: int) -> None:
        def receive(out: Tensor) -> None:
            collective(received := out.clone(), group=self.group, group_src=source)
            out.copy_(received)

        _launch(receive, tensor)

    group_start = group_end = bind_stream = destroy = returning(None)


def _deny_symmetric_memory(fabric: ModuleType) -> None:
    """Report symmetric memory as unsupported, so that vLLM uses NCCL.

    Virtual GPUs cannot map each other's memory.
    """
    if kinds := getattr(fabric, "SymmetricMemoryTopology", None):
        replace(fabric, get_symmetric_memory_topology=returning(kinds.UNSUPPORTED))


def install() -> None:
    for name, value in _WITHOUT_SHARED_MEMORY.items():
        os.environ.setdefault(name, value)
    when_imported("vllm.distributed.device_communicators.pynccl")(
        lambda module: replace(module, PyNcclCommunicator=Communicator)
    )
    when_imported("vllm.distributed.device_communicators.nvlink_fabric", optional=True)(
        _deny_symmetric_memory
    )
