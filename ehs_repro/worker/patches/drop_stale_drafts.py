"""Fix: make the scheduler drop the draft placeholders of a request that it leaves out of a step."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from ehs_repro.worker.planting import around


@around(AsyncScheduler, "_update_after_schedule")
def drop(update: Any, scheduler: Any, scheduled: Any) -> None:
    update(scheduler, scheduled)
    for request in scheduler.running:
        if request.request_id not in scheduled.num_scheduled_tokens:
            request.spec_token_ids = []
