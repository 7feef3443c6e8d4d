"""Imports and warms up vLLM once in the fork server, so that every case inherits the work."""

import contextlib
import functools
import gc
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from pydantic import BaseModel, ConfigDict

from ... import virtual_gpu
from ...results import CacheMap, Finding, Holding, RequestResult, Result
from ...system.variable_names import SCRATCH_VARIABLE
from ...virtual_gpu import uses_fast_path

# vLLM imports these modules only when it builds an engine or runs its first step.
_LATE_IMPORTS = """
vllm.v1.worker.gpu_worker vllm.v1.worker.gpu.model_runner vllm.v1.worker.gpu_model_runner
vllm.v1.engine.core vllm.v1.core.sched.async_scheduler vllm.v1.executor.uniproc_executor
vllm.compilation.backends vllm.compilation.piecewise_backend vllm.compilation.cuda_graph
vllm.v1.attention.backends.triton_attn vllm.v1.attention.backends.flash_attn
vllm.v1.attention.backends.flex_attention vllm.model_executor.models.extract_hidden_states
vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector
vllm.entrypoints.common.cli_args vllm.model_executor.layers.quantization.online.base
vllm.v1.worker.gpu.spec_decode.extract_hidden_states vllm.v1.attention.backends.gdn_attn
vllm.v1.attention.backends.turboquant_attn vllm.distributed.elastic_ep.elastic_execute
vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm_plans vllm.model_inspection numpy.ctypeslib
vllm.distributed.localization vllm.v1.worker.gpu.spec_decode.extract_hidden_states_config
vllm.v1.worker.gpu.model_states.default vllm.v1.worker.gpu.model_states.mamba_hybrid
vllm.device_allocator.alloc_conf vllm.model_executor.models.expert_substitution
vllm.utils.jit_monitor vllm.distributed.device_communicators.xpu_communicator
"""
_KERNELS_OF_EVERY_STEP = """
block_table gpu.block_table gpu.buffer_utils gpu.input_batch gpu.sample.gumbel
gpu.spec_decode.rejection_sampler gpu.spec_decode.rejection_sampler_utils
"""


def import_vllm(before_vllm: Callable[[], None] = lambda: None) -> None:
    """Install the virtual GPU if it is in use, call `before_vllm`, and import vLLM.

    This also limits torch to one thread, and imports the vLLM modules that would otherwise load
    only when an engine starts.
    """
    with _without_garbage_collection():
        import torch

        from . import v0_engine

        torch.set_num_threads(1)  # With several threads, writes to a repeated index would race.
        if virtual_gpu.is_active():
            virtual_gpu.install()
        before_vllm()
        # vLLM's server defines hundreds of pydantic models, and few cases use any of them. Make
        # them build their validators on first use.
        deferred = ConfigDict(defer_build=uses_fast_path("validators"))
        with mock.patch.object(BaseModel, "model_config", deferred):
            from vllm import LLM  # noqa: F401

            if uses_fast_path("late-imports") and not v0_engine.is_in_use():
                _import_late_modules()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Disable garbage collection during the `with` body, and call `gc.freeze()` after it.

    Importing vLLM creates millions of objects and almost no garbage, so scanning them wastes time.
    `gc.unfreeze` is also made a no-op for the rest of the process. None of this happens if the "gc"
    fast path is turned off.
    """
    if is_fast := uses_fast_path("gc"):
        gc.disable()
    yield
    if is_fast:
        gc.freeze()
        # During engine start-up vLLM unfreezes and collects the heap, which would take a second in
        # every case.
        gc.unfreeze = lambda: None
    gc.enable()


def _import_late_modules() -> None:
    for name in _LATE_IMPORTS.split():
        with contextlib.suppress(ImportError):  # Some releases do not have this module.
            importlib.import_module(name)


def warm_up() -> None:
    """Do slow one-time setup in the fork server, so that the forked cases need not repeat it.

    This builds the pydantic validators of results. On the virtual GPU, except with the V0 engine,
    it also prepares vLLM's logging, Dynamo, Inductor, package entry points and Triton kernels.
    """
    import torch

    from ..models import stamps
    from . import v0_engine

    for record in (Result, RequestResult, Finding, CacheMap, Holding):
        record.model_rebuild()
    if not virtual_gpu.is_active() or v0_engine.is_in_use():
        return
    steps = {
        "logging": _configure_logging,
        "dynamo": _warm_up_dynamo,
        "inductor": virtual_gpu.prepare_compiler_passes,
        "entry-points": _cache_entry_points,
        "triton-cache": _parse_kernels,
    }
    for name in filter(uses_fast_path, steps):
        steps[name]()
    stamps.contexts(torch.zeros(1, dtype=torch.long))


def _configure_logging() -> None:
    """Configure vLLM's logging now, which is slow because it visits every logger."""
    with contextlib.suppress(ImportError):  # Some releases do not have this function.
        from vllm.config.logging import LoggingConfig
        from vllm.logger import configure_logging_if_needed

        configure_logging_if_needed(LoggingConfig())


def _warm_up_dynamo() -> None:
    """Compile a small function to fill Dynamo's caches, and disable some slow Dynamo work.

    That work is rebuilding the trace rules, looking up function names for comments, and timing
    guards.
    """
    import torch

    def like_a_model(input_ids: Any, positions: Any, weight: Any) -> Any:
        rows = torch.nn.functional.embedding(input_ids.long(), weight)
        parts = [positions.new_empty((rows.shape[0], 64)), torch.empty(rows.shape), rows]
        return [part.view(-1, 1, 64).view(-1, 64) for part in parts]

    inputs = [torch.zeros(8, dtype=kind)[:5] for kind in (torch.int32, torch.int64)]
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 0)
    torch.compile(like_a_model, backend="eager")(*inputs, torch.ones(2, 64))
    torch._dynamo.reset()
    # Creating a process group clears Dynamo's rule tables, in case they were built before torch was
    # fully imported. Keep the tables.
    torch._dynamo.trace_rules.clear_lru_cache = lambda: None
    # Dynamo would tokenize each file that it traces, only to name a function in a comment.
    torch._dynamo.symbolic_convert.get_funcname = lambda filename, lineno: None
    # Dynamo would flush the CPU cache, only to time its guards for a log message.
    torch._dynamo.guards.profile_guard_manager = lambda *args: 0.0


def _cache_entry_points() -> None:
    """Cache the entry points of the installed packages.

    vLLM queries them four times during start-up, and each query reads every package's metadata.
    """
    on_disk: Any = importlib.metadata.PathDistribution

    def cached(original: property) -> property:
        read = functools.cache(lambda path: original.__get__(on_disk(path)))
        return property(lambda distribution: read(distribution._path))

    for name in ("entry_points", "_normalized_name"):
        setattr(on_disk, name, cached(getattr(on_disk, name)))
    importlib.metadata.entry_points()


def _parse_kernels() -> None:
    """Parse the Triton kernels that every engine step uses, so that forks need not do it again."""
    modules = (sys.modules.get(f"vllm.v1.worker.{name}") for name in _KERNELS_OF_EVERY_STEP.split())
    cache = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))
    virtual_gpu.prepare_triton_kernels(filter(None, modules), cache)
