"""Fix: the connector forgets the blocks that a resumed request held before it was preempted."""

from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "build_connector_meta")
def forget(build: Any, own: Any, scheduled: Any) -> Any:
    for name in scheduled.scheduled_cached_reqs.resumed_req_ids:
        own._req_blocks[name] = []
    return build(own, scheduled)
