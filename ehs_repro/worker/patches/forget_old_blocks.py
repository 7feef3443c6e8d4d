"""Fix: when a preempted request resumes, the connector forgets the blocks it held before."""

from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "build_connector_meta")
def forget(build: Any, instance: Any, scheduled: Any) -> Any:
    for name in scheduled.scheduled_cached_reqs.resumed_req_ids:
        instance._req_blocks[name] = []
    return build(instance, scheduled)
