"""Fix: a prompt of embeddings is saved with a row, and a placeholder id, for each of them."""

import copy
from typing import Any

import torch

from ehs_repro.worker.compat.storage import saves_output_rows
from ehs_repro.worker.planting import around, connector


def fill_when_finished(finish: Any, own: Any, request: Any, blocks: Any) -> Any:
    answer = finish(own, request, blocks)
    if (pending := own._pending_saves.get(request.request_id)) and not len(pending.token_ids):
        pending.token_ids = torch.zeros(request.num_prompt_tokens, dtype=torch.long)
    return answer


def fill_when_scheduled(build: Any, own: Any, scheduled: Any) -> Any:
    scheduled = copy.copy(scheduled)  # The runner has to see that there are no ids.
    scheduled.scheduled_new_reqs = [*map(copy.copy, scheduled.scheduled_new_reqs)]
    for request in scheduled.scheduled_new_reqs:
        request.prompt_token_ids = request.prompt_token_ids or [0] * len(request.prompt_embeds)
    return build(own, scheduled)


if saves_output_rows():
    around(connector(), "request_finished")(fill_when_finished)
else:
    around(connector(), "build_connector_meta")(fill_when_scheduled)
