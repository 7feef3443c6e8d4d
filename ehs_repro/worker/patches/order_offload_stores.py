"""Fix: make SimpleCPUOffloadConnector's stores wait for the model's stream.

As in vLLM's own fix, a store also reads its source in stream order, or the wait would not apply.
"""

from typing import Any

import torch
from vllm.v1.simple_kv_offload.copy_backend import DmaCopyBackend

from ehs_repro.worker.planting import around

SRC_ACCESS_ORDER_STREAM = 1


@around(DmaCopyBackend, "launch_copy")
def wait_then_store(launch: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs["is_store"]:
        backend._store_params.attrs.srcAccessOrder = SRC_ACCESS_ORDER_STREAM
        backend._store_stream.wait_stream(torch.cuda.current_stream())
    launch(backend, *args, **kwargs)
