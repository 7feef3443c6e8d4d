"""A patch whose fault needs one condition to show. Tests put `FAULT = "case"` before it."""

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ehs_repro.worker.planting import alter_rows, around, connector, rewrite

SCHEDULED = "request = self.requests[req_id]"
DECODES = "request.num_output_tokens > 0"
ENDS_A_BLOCK = "request.num_computed_tokens % 16 == 0"
EDITS = {
    "hybrid-extraction": (
        connector(),
        "request_finished_all_groups",
        {"block_ids[self._cache_kv_group_id]": "block_ids[self._cache_kv_group_id - 1] * 99"},
    ),
    "hybrid-prefix": (
        MambaHybridModelState,
        "add_request",
        {"(new_req_data.num_computed_tokens - 1) // mamba_block_size": "-1"},
    ),
    "draft-shape": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert not {DECODES}"},
    ),
    "last-chunk": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert {ENDS_A_BLOCK} or {DECODES}"},
    ),
    "no-new-block": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert {ENDS_A_BLOCK} or request.num_computed_tokens == 0"},
    ),
}

if (fault := globals()["FAULT"]) == "fp8-cache":

    @around(Scheduler, "__init__")
    def round_as_the_cache_does(build, scheduler, *arguments, **named):
        build(scheduler, *arguments, **named)
        if scheduler.cache_config.cache_dtype.startswith("fp8"):
            alter_rows(lambda rows: rows.copy_(rows.to(torch.float8_e5m2)))

else:
    rewrite(*EDITS[fault])
