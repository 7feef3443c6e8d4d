"""Skips the parts of the GPU worker's start-up that only compile kernels or measure memory."""

from types import ModuleType
from typing import Any

from ..cuda.launches import dummy_batches
from ..replacing import IfPresent, around, replace, returning, when_imported


def _run_without_costly_kernels(method: Any, worker: Any) -> Any:
    """Wrap a worker's start-up method, so that its dummy batches skip the slow kernels.

    The slow kernels include attention, large matmuls and Triton kernels. vLLM discards the output
    of dummy batches, and interpreting their kernels can take hours.
    """
    from vllm.forward_context import is_forward_context_available

    with dummy_batches(is_forward_context_available):
        return method(worker)


def _skip_kernel_warm_up(gpu_worker: ModuleType) -> None:
    replace(
        gpu_worker,
        kernel_warmup=returning(None),
        warmup_kernels=returning(None),
        run_kv_cache_sizing_warmup=IfPresent(returning(None)),
    )
    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        around(gpu_worker.Worker, name)(_run_without_costly_kernels)


def _skip_dummy_sampler_run(module: ModuleType) -> None:
    replace(module.GPUModelRunner, _dummy_sampler_run=returning(None))


def install() -> None:
    when_imported("vllm.v1.worker.gpu.model_runner")(_skip_dummy_sampler_run)
    when_imported("vllm.v1.worker.gpu_model_runner", optional=True)(_skip_dummy_sampler_run)
    when_imported("vllm.v1.worker.gpu_worker")(_skip_kernel_warm_up)
    # The JIT monitor reports kernels that compile after warm-up, and imports every compiler to do
    # so.
    when_imported("vllm.utils.jit_monitor", optional=True)(
        lambda monitor: replace(monitor, activate=returning(None))
    )
