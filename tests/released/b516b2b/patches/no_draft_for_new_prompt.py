"""Fix: the scheduler pads a new request with drafts only if it has a state to go back to."""

from vllm.v1.core.sched.scheduler import Scheduler

from ehs_repro.worker.planting import rewrite

rewrite(
    Scheduler,
    "schedule",
    {"(scheduled_running_reqs or num_computed_tokens > 0)": "num_computed_tokens > 0"},
)
