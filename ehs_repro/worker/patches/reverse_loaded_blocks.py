"""Fault: make the offloading connectors load a request's blocks back in reverse order.

The cases `offload-native` and `offload-extraction` detect this fault.
"""

from typing import Any

from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyStream
from vllm.v1.simple_kv_offload.copy_backend import DmaCopyBackend

from ehs_repro.worker.planting import around


@around(DmaCopyBackend, "launch_copy")
def reverse_blocks(launch: Any, backend: Any, sources: list[int], *args: Any, **kwargs: Any) -> Any:
    return launch(backend, sources if kwargs["is_store"] else sources[::-1], *args, **kwargs)


@around(TorchCopyStream, "submit")
def reverse_addresses(submit: Any, stream: Any, batch: Any, count: int) -> None:
    if not stream._engine.device_to_cpu:
        batch.src_ptrs[:count] = batch.src_ptrs[:count][::-1].copy()
    submit(stream, batch, count)
