"""The vLLM platform. It answers as the CUDA platform does wherever the host can."""

from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from . import memory


def _is_compiled(config: Any) -> bool:
    return bool(config.compilation_config.mode)


class VirtualPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.world_size > 1:
            raise NotImplementedError("the virtual GPU is one device; this needs several")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.gpu_worker.VirtualWorker"
        # vLLM still traces, splits and captures the model. Only code generation is
        # dropped, and with it the passes that fuse into compiled kernels.
        compilation = vllm_config.compilation_config
        if compilation.backend in ("", "inductor") and not {"all", "none"} & {
            *compilation.custom_ops
        }:
            compilation.custom_ops.append("none" if _is_compiled(vllm_config) else "all")
        compilation.backend = "eager"
        for name in vars(compilation.pass_config):
            if name.startswith("fuse_"):
                setattr(compilation.pass_config, name, False)

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"  # So that vLLM picks the defaults that it would on CUDA.

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        norm = ["native"] if _is_compiled(vllm_config) else ["vllm_c", "native"]
        norms = {"rms_norm", "fused_add_rms_norm"} & set(IrOpPriorityConfig.__annotations__)
        return IrOpPriorityConfig.with_default(["native"], **dict.fromkeys(norms, norm))

    @classmethod
    def import_ir_kernels(cls) -> None:
        from vllm import ir

        super().import_ir_kernels()
        for name in ("rms_norm", "fused_add_rms_norm"):
            if hasattr(ir.ops, name):
                getattr(ir.ops, name).impls["vllm_c"].supported = True

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        pass

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        pass

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return memory.NAME

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return memory.TOTAL_BYTES

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        return 0.0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return memory.COMPUTE_UNITS

    @classmethod
    def set_device(cls, device: object) -> None:
        pass

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        # The CUDA platform forwards what it lacks to torch.cuda; the base would ask torch.cpu.
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cuda, name, None)
