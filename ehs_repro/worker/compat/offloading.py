"""Hooks into the connectors that move KV cache blocks out of the GPU and load them back."""

import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ...cases.connectors import MULTI_CONNECTOR
from ...results import Condition
from ...virtual_gpu import around, when_imported
from . import storage

_POLL_SECONDS = 0.0005


def settings_of(scheduler: Any) -> dict[Condition, object]:
    """Return whether each condition that follows from a scheduler's connectors holds."""
    return {
        "multi-connector": type(scheduler.connector).__name__ == MULTI_CONNECTOR,
        "offloading-size": getattr(scheduler.vllm_config.cache_config, "kv_offloading_size", None),
    }


def when_blocks_are_loaded(observe: Callable[[str], object]) -> None:
    """Call `observe` with a request's name when the scheduler has a connector load its blocks."""
    from vllm.v1.engine.core import EngineCore

    def allocated(update: Any, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        if num_external_tokens:
            observe(storage.sequence_name(request.request_id))
        return update(request, blocks, num_external_tokens)

    @around(EngineCore, "__init__")
    def build(initialise: Any, core: Any, *args: Any, **kwargs: Any) -> None:
        initialise(core, *args, **kwargs)
        if connector := core.scheduler.connector:
            around(connector, "update_state_after_alloc")(allocated)


def keep_cpu_cache_in(folder: Path) -> None:
    """Make OffloadingConnector map its CPU cache from a file in `folder`, and not in /dev/shm.

    A case's processes are killed, so they would leave the file behind.
    """

    @when_imported("vllm.v1.kv_offload.cpu.shared_offload_region", optional=True)
    def redirect(module: ModuleType) -> None:
        if hasattr(module, "SHM_PATH"):
            vars(module)["SHM_PATH"] = str(folder)


def wait_for_the_copy_thread() -> None:
    """Make each step wait until SimpleCPUOffloadConnector's thread has launched the step's copies.

    The step in which a load finishes would otherwise depend on thread timing, so a case would not
    repeat. The wait polls, which the race checker does not count as ordering anything.
    """

    @when_imported("vllm.v1.simple_kv_offload.copy_backend", optional=True)
    def wrap(module: ModuleType) -> None:
        @around(module.DmaCopyBackend, "launch_copy")
        def launch(submit: Any, backend: Any, *args: Any, events_list: Any, **kwargs: Any) -> None:
            before = len(events_list)
            submit(backend, *args, events_list=events_list, **kwargs)
            while len(events_list) == before and backend._thread.is_alive():
                time.sleep(_POLL_SECONDS)
