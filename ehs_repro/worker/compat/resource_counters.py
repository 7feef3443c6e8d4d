"""Measures the resources that an idle engine holds, to detect leaks over many requests."""

import gc
import sys
import threading
import tracemalloc
from collections import deque
from typing import Any, Literal, NamedTuple

import psutil
import torch

from ..blame import is_under_test, place

Unit = Literal[
    "blocks", "entries", "descriptors", "threads", "bytes", "traced", "objects", "resident"
]


class ResourceCounter(NamedTuple):
    """A resource that could leak, such as threads. `name` describes it in the report of a leak."""

    unit: Unit
    name: str


Reading = dict[ResourceCounter, int]


def _release_caches(engine: Any) -> Any:
    """Empty the prefix cache, collect garbage, and return the engine core.

    This releases what an idle engine may legitimately keep, so that it is not counted as a leak.
    """
    core = engine.engine_core.engine_core
    core.scheduler.kv_cache_manager.block_pool.reset_prefix_cache()
    gc.collect()
    return core


def read(engine: Any) -> Reading:
    """Empty an idle engine's prefix cache, and return how much of each resource it still holds.

    The resources are cache blocks, threads, file descriptors, tensor memory, Python allocations,
    resident memory and the entries of vLLM's containers.
    """
    core = _release_caches(engine)
    pool = core.scheduler.kv_cache_manager.block_pool
    process = psutil.Process()
    return {
        ResourceCounter("blocks", "cache blocks in use"): pool.num_gpu_blocks
        - pool.get_num_free_blocks(),
        ResourceCounter("threads", "threads"): threading.active_count(),
        ResourceCounter("descriptors", "open file descriptors"): process.num_fds(),
        ResourceCounter("bytes", "bytes in device or pinned tensors"): _bytes_in_tensors(),
        ResourceCounter("objects", "Python's allocations"): sys.getallocatedblocks(),
        ResourceCounter("resident", "resident bytes"): process.memory_info().rss,
        **_container_sizes(engine, core),
    }


def _container_sizes(engine: Any, core: Any) -> Reading:
    """Return the length of each dict, list, set and deque attribute of the engine's main objects.

    Those are the scheduler, the connectors, the model runner and the output processor.
    """
    from vllm.distributed import kv_transfer

    runner = core.model_executor.driver_worker.model_runner
    owners = [core.scheduler, core.scheduler.connector, runner, engine.output_processor]
    owners += [kv_transfer.get_kv_transfer_group()] if kv_transfer.has_kv_transfer_group() else []
    # A MultiConnector holds the connectors that do the work.
    owners += [child for owner in owners for child in getattr(owner, "_connectors", ())]
    sizes: Reading = {}
    for owner in filter(None, owners):
        for name, table in {**vars(type(owner)), **vars(owner)}.items():
            if isinstance(table, (dict, list, set, deque)):
                counter = ResourceCounter("entries", f"entries in {type(owner).__name__}.{name}")
                sizes[counter] = sizes.get(counter, 0) + len(table)
    return sizes


def _bytes_in_tensors() -> int:
    """Return the total size of all live device tensors and pinned tensors.

    The harness keeps its own tensors in ordinary host memory, so they are not counted.
    """
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if each.is_cuda or each.is_pinned())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def read_traced_memory(engine: Any) -> Reading:
    """Return the live bytes that tracemalloc attributes to each line of the code under test.

    The code under test is vLLM, the patches and the connector.
    """
    _release_caches(engine)
    sizes: Reading = {}
    for line in tracemalloc.take_snapshot().statistics("lineno"):
        frame = line.traceback[0]
        if is_under_test(frame.filename):
            name = f"bytes allocated at {place(frame.filename, frame.lineno)}"
            sizes[ResourceCounter("traced", name)] = line.size
    return sizes
