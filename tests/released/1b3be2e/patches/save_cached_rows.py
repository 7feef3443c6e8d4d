"""Fix: the connector finds a new request's rows by its own blocks, cached ones too."""

from typing import Any

import torch

from ehs_repro.worker.planting import around, connector, rewrite


@around(connector(), "build_connector_meta")
def add_slots(build: Any, own: Any, scheduled: Any) -> Any:
    metadata = build(own, scheduled)
    for request in metadata.requests:
        blocks = torch.tensor(own._req_blocks[request.req_id])
        positions = torch.arange(len(request.token_ids))
        size = own._block_size
        request.slots = blocks[positions // size] * size + positions % size
    return metadata


rewrite(
    connector(),
    "save_kv_layer",
    {"slot_mapping[offset : offset + num_tokens]": "request.slots.to(kv_layer.device)"},
)
