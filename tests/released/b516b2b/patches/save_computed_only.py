"""Fix: a request that ends early saves only the tokens that were computed."""

from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "request_finished")
def cut_short(finish: Any, own: Any, request: Any, blocks: list[int]) -> Any:
    answer = finish(own, request, blocks)
    if pending := own._pending_saves.get(request.request_id):
        pending.token_ids = pending.token_ids[: request.num_computed_tokens]
    return answer
