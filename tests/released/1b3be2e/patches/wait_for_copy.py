"""Fix: the model's stream waits for the connector's copy, before it goes on to the next step."""

from typing import Any

import torch

from ehs_repro.worker.planting import around, connector


@around(connector(), "save_kv_layer")
def then_wait(save: Any, own: Any, *args: Any, **kwargs: Any) -> None:
    save(own, *args, **kwargs)
    if stream := getattr(own, "_copy_stream", None):
        torch.cuda.current_stream().wait_stream(stream)
