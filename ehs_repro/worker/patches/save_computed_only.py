"""Fix: a request that ends early saves only the tokens that were computed."""

from typing import Any

from ehs_repro.worker.compat.storage import saves_output_rows
from ehs_repro.worker.planting import around, connector


def cut_short(finish: Any, own: Any, request: Any, blocks: list[int]) -> Any:
    answer = finish(own, request, blocks)
    if pending := own._pending_saves.get(request.request_id):
        pending.token_ids = pending.token_ids[: request.num_computed_tokens]
    return answer


def cut_each_step(build: Any, own: Any, scheduled: Any) -> Any:
    """An older connector writes the file anew as the prompt advances."""
    metadata, cached = build(own, scheduled), scheduled.scheduled_cached_reqs
    before = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    before |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
    for request in metadata.requests:
        computed = before[request.req_id] + scheduled.num_scheduled_tokens[request.req_id]
        request.token_ids = request.token_ids[:computed]
    return metadata


if saves_output_rows():
    around(connector(), "request_finished")(cut_short)
else:
    around(connector(), "build_connector_meta")(cut_each_step)
