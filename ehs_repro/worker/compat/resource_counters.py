"""Measures the resources that an idle engine holds, to detect leaks over many requests."""

import gc
import sys
import threading
import tracemalloc
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch._subclasses import FakeTensor

from ..blame import is_under_test, place
from . import storage

Unit = Literal[
    "blocks", "entries", "descriptors", "threads", "bytes", "traced", "objects", "resident"
]


class ResourceCounter(NamedTuple):
    """A resource that could leak, such as threads. `name` describes it in the report of a leak."""

    unit: Unit
    name: str


Reading = dict[ResourceCounter, int]
BLOCKS_IN_USE = ResourceCounter("blocks", "cache blocks in use")


def _release_caches(engine: Any) -> Any:
    """Empty the prefix cache, collect garbage, and return the engine core.

    This releases what an idle engine may legitimately keep, so that it is not counted as a leak.
    """
    core = engine.engine_core.engine_core
    core.scheduler.kv_cache_manager.block_pool.reset_prefix_cache()
    gc.collect()
    # Python's attribute cache keeps up to 4,096 names, including the temporary strings by which
    # NumPy and torch look up attributes. It fills slowly, which looks like a leak.
    sys._clear_type_cache()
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
        BLOCKS_IN_USE: pool.num_gpu_blocks - pool.get_num_free_blocks(),
        ResourceCounter("threads", "threads"): threading.active_count(),
        ResourceCounter("descriptors", "open file descriptors"): process.num_fds(),
        ResourceCounter("bytes", "bytes in device or pinned tensors"): _bytes_in_tensors(),
        ResourceCounter("objects", "Python's allocations"): sys.getallocatedblocks(),
        ResourceCounter("resident", "resident bytes"): process.memory_info().rss,
        **_container_sizes(engine),
    }


def _containers(
    engine: Any, with_runner: bool
) -> Iterator[tuple[ResourceCounter, Collection[Any]]]:
    """Yield each dict, list, set and deque attribute of the engine's main objects.

    Those are the scheduler, its encoder cache, the connectors, the output processor and, if
    `with_runner` is set, the model runner.
    """
    from vllm.distributed import kv_transfer

    core = engine.engine_core.engine_core
    scheduler = core.scheduler
    owners = [
        scheduler,
        scheduler.encoder_cache_manager,
        scheduler.connector,
        engine.output_processor,
    ]
    owners += [core.model_executor.driver_worker.model_runner] if with_runner else []
    owners += [kv_transfer.get_kv_transfer_group()] if kv_transfer.has_kv_transfer_group() else []
    # A MultiConnector holds the connectors that do the work.
    owners += [child for owner in owners for child in getattr(owner, "_connectors", ())]
    for owner in filter(None, owners):
        for name, table in {**vars(type(owner)), **vars(owner)}.items():
            if isinstance(table, (dict, list, set, deque)):
                yield ResourceCounter("entries", f"entries in {type(owner).__name__}.{name}"), table


def _container_sizes(engine: Any) -> Reading:
    sizes = Counter[ResourceCounter]()
    for counter, table in _containers(engine, with_runner=True):
        sizes[counter] += len(table)
    return dict(sizes)


def entries_for_requests(engine: Any, names: Collection[str]) -> dict[str, int]:
    """Return how many entries for these requests each of the engine's containers has, if any.

    The model runner is left out, because it keeps its latest batch until it gets another.
    """
    entries = Counter[str]()
    for counter, table in _containers(engine, with_runner=False):
        ids = (str(getattr(each, "request_id", each)) for each in list(table))
        entries[counter.name] += sum(storage.sequence_name(id_) in names for id_ in ids)
    return dict(+entries)


def _bytes_in_tensors() -> int:
    """Return the total size of all live device tensors and pinned tensors.

    The harness keeps its own tensors in ordinary host memory, so they are not counted.
    """
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    tensors = (each for each in tensors if not isinstance(each, FakeTensor))
    storages = (each.untyped_storage() for each in tensors if each.is_cuda or each.is_pinned())
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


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
