"""The worker's start-up, less the work that only compiles kernels or measures memory."""

from types import ModuleType
from typing import Any

from ..cuda.launches import dummy_batches
from ..replacing import IfPresent, around, replace, returning, when_imported


def _starting_up(method: Any, worker: Any) -> Any:
    """The output of a dummy batch is thrown away, and interpreting it can take hours."""
    from vllm.forward_context import is_forward_context_available

    with dummy_batches(is_forward_context_available):
        return method(worker)


def _trim(gpu_worker: ModuleType) -> None:
    replace(
        gpu_worker,
        kernel_warmup=returning(None),
        warmup_kernels=returning(None),
        run_kv_cache_sizing_warmup=IfPresent(returning(None)),
    )
    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        around(gpu_worker.Worker, name)(_starting_up)


def _sample_nothing(module: ModuleType) -> None:
    replace(module.GPUModelRunner, _dummy_sampler_run=returning(None))


def install() -> None:
    when_imported("vllm.v1.worker.gpu.model_runner")(_sample_nothing)
    when_imported("vllm.v1.worker.gpu_model_runner", optional=True)(_sample_nothing)
    when_imported("vllm.v1.worker.gpu_worker")(_trim)
    # It reports late compilation, and imports every compiler to do so.
    when_imported("vllm.utils.jit_monitor", optional=True)(
        lambda monitor: replace(monitor, activate=returning(None))
    )
