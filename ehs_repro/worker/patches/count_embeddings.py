"""Fix: a prompt of embeddings is saved with a row, and a placeholder id, for each of them."""

from typing import Any

import torch

from ehs_repro.worker.planting import around, connector


@around(connector(), "request_finished")
def fill_ids(finish: Any, own: Any, request: Any, blocks: Any) -> Any:
    answer = finish(own, request, blocks)
    if (pending := own._pending_saves.get(request.request_id)) and not len(pending.token_ids):
        pending.token_ids = torch.zeros(request.num_prompt_tokens, dtype=torch.long)
    return answer
