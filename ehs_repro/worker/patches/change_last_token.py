"""Fault: add 1 to the id of the last token that fits in max_model_len, in a step with no drafts.

The case `max-len-boundary` detects this fault.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from ehs_repro.worker.planting import around


@around(Scheduler, "update_from_output")
def corrupt(
    update: Any, scheduler: Any, scheduled: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    for engine_id, count in scheduled.num_scheduled_tokens.items():
        request = scheduler.requests.get(engine_id)
        if request and count == 1 and request.num_tokens == scheduler.max_model_len - 1:
            sampled = output.sampled_token_ids[output.req_ids.index(engine_id)]
            sampled[:] = [token + 1 for token in sampled]
    return update(scheduler, scheduled, output, *args, **kwargs)
