"""Makes torch.distributed use gloo instead of NCCL, and listen only on the loopback interface."""

import functools
import importlib
import os
import socket
from typing import Any

import torch.distributed
from torch.distributed import distributed_c10d

from ..replacing import around, replace
from .races import clocks
from .races.clocks import host_clocks
from .streams import current_stream

LOOPBACK = "127.0.0.1"
_TCPStore: Any = torch.distributed.TCPStore
_Gloo: Any = torch.distributed.ProcessGroupGloo


class LoopbackStore(_TCPStore):
    """A TCPStore that listens only on loopback.

    Torch's TCPStore listens on every interface, whatever host name it is given.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if is_master and kwargs.get("master_listen_fd") is None:
            listener = socket.create_server((LOOPBACK, port))
            port, kwargs["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *args, **kwargs)


def _create_group_on_gloo(
    create: Any, size: int, rank: int, ranks: Any, backend: str, *rest: Any, **named: Any
) -> Any:
    """Wrap torch's process group constructor, to create a gloo group where NCCL was requested."""
    if "nccl" in backend or backend == "undefined":
        backend = distributed_c10d.Backend("gloo")
        named = {
            k: None if k.endswith("_options") or k == "device_id" else v for k, v in named.items()
        }
    return create(size, rank, ranks, backend, *rest, **named)


@functools.cache
def _gloo_device(pid: int) -> Any:
    """Return the gloo device (gloo's network endpoint) for the process `pid`, creating it once.

    The cache is keyed by process id, because a device's polling thread does not survive a fork.
    """
    return _Gloo.create_device(hostname=LOOPBACK)


def _init_with_shared_device(
    init: Any, group: Any, store: Any, rank: int, size: int, *rest: Any, **named: Any
) -> None:
    """Wrap ProcessGroupGloo.__init__, so that all single-rank groups share one gloo device.

    A gloo device is gloo's network endpoint. Each device has a polling thread, and vLLM creates
    about a dozen groups even for one rank.
    """
    if size > 1 or rest:
        return init(group, store, rank, size, *rest, **named)
    options = _Gloo._Options()
    options._devices = [_gloo_device(os.getpid())]
    return init(group, store, rank, size, options)


def merge_stream_clocks(group: Any) -> None:
    """Tell the race checker that the running collective follows all ranks' earlier stream work.

    A collective ends only after every rank of `group` has joined it, so the vector clocks of the
    ranks' current streams are merged.
    """
    if host_clocks.is_on:
        clock = current_stream().clock
        rank_clocks: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(rank_clocks, clock, group)
        for other in rank_clocks:
            clocks.join(clock, other)


def all_reduced(
    source: torch.Tensor, group: Any, op: Any = torch.distributed.ReduceOp.SUM
) -> torch.Tensor:
    """Return a new tensor with the reduction of the CPU tensor `source` over `group`."""
    merge_stream_clocks(group)
    torch.distributed.all_reduce(total := source.clone(), op, group)
    return total


def install() -> None:
    around(_Gloo, "__init__")(_init_with_shared_device)
    around(distributed_c10d, "_new_process_group_helper")(_create_group_on_gloo)
    for module in (torch.distributed, importlib.import_module("torch.distributed.rendezvous")):
        replace(module, TCPStore=LoopbackStore)
