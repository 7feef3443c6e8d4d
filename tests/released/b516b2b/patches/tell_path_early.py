"""Fix: every output carries the request's path, since a stop string ends it outside the engine."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from ehs_repro.worker.planting import around


@around(Scheduler, "update_from_output")
def add_paths(update: Any, scheduler: Any, *args: Any) -> Any:
    by_client = update(scheduler, *args)
    for output in (each for batch in by_client.values() for each in batch.outputs):
        if path := scheduler.connector._request_filenames.get(output.request_id):
            output.kv_transfer_params = {"hidden_states_path": path}
    return by_client
