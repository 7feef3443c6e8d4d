"""vLLM's GPU worker, less device set-up, memory profiling and kernel warm-up."""

import contextlib
import importlib
import tempfile
from typing import Any

import torch
from vllm.forward_context import is_forward_context_available
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import buffer_utils

from . import memory
from .stand_in import replace, returning
from .triton_interpreter import skipping_launches

# Warm-up exists to compile kernels before the first request; none is compiled here.
replace(gpu_worker, kernel_warmup=returning(None), warmup_kernels=returning(None))
with contextlib.suppress(ImportError):  # It reports late compilation, and imports every compiler.
    replace(importlib.import_module("vllm.utils.jit_monitor"), activate=returning(None))
replace(
    buffer_utils,
    is_uva_available=returning(True),
    get_accelerator_view_from_cpu_tensor=lambda tensor: tensor,
)
# The CUDA path of the norm works in place, and the portable one does not.
replace(RMSNorm, forward_oot=lambda norm, *args, **kwargs: norm.forward_cuda(*args, **kwargs))


def _dummy_batches() -> Any:
    """Their output is thrown away, and interpreting attention over them can take hours."""
    return skipping_launches(is_forward_context_available)


class VirtualWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # A file store, because torch's TCP store listens on every interface.
        self._store = tempfile.TemporaryDirectory(prefix="ehs-repro-store-")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, f"file://{self._store.name}/store", self.local_rank, "gloo"
        )
        gpu_worker.set_random_seed(self.model_config.seed)
        gpu_worker.init_workspace_manager(self.device, 1)
        if getattr(self, "use_v2_model_runner", True):
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)
        replace(self.model_runner, _dummy_sampler_run=returning(None))

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        with gpu_worker.set_current_vllm_config(self.vllm_config), _dummy_batches():
            self.model_runner.profile_run()  # This is also where the model is compiled.
        cache = self.cache_config
        share = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
        return cache.kv_cache_memory_bytes or int(memory.TOTAL_BYTES * share)

    def compile_or_warm_up_model(self) -> Any:
        with _dummy_batches():
            return super().compile_or_warm_up_model()

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()

    def _scoped_allocator_max_split(self, *args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext()
