"""Fix: make the model's stream wait for the connector's copy before it runs the next step."""

from typing import Any

import torch

from ehs_repro.worker.planting import around, connector


@around(connector(), "save_kv_layer")
def save_then_wait(save: Any, instance: Any, *args: Any, **kwargs: Any) -> None:
    save(instance, *args, **kwargs)
    if stream := getattr(instance, "_copy_stream", None):
        torch.cuda.current_stream().wait_stream(stream)
