"""Fix: make the connector discard a preempted request's old block list when the request resumes."""

from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "build_connector_meta")
def forget(build: Any, instance: Any, scheduled: Any) -> Any:
    for name in scheduled.scheduled_cached_reqs.resumed_req_ids:
        instance._req_blocks[name] = []
    return build(instance, scheduled)
