"""Fix: make the connector save all of a new request's rows, even those of a prefix cache hit.

The connector then finds the rows through the request's blocks, not through the step's slot mapping.
"""

from typing import Any

import torch

from ehs_repro.worker.planting import around, connector, rewrite


@around(connector(), "build_connector_meta")
def add_slots(build: Any, instance: Any, scheduled: Any) -> Any:
    metadata = build(instance, scheduled)
    for request in metadata.requests:
        blocks = torch.tensor(instance._req_blocks[request.req_id])
        positions = torch.arange(len(request.token_ids))
        size = instance._block_size
        request.slots = blocks[positions // size] * size + positions % size
    return metadata


rewrite(
    connector(),
    "save_kv_layer",
    {"slot_mapping[offset : offset + num_tokens]": "request.slots.to(kv_layer.device)"},
)
