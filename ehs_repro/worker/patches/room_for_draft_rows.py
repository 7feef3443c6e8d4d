"""Fix: the compiled range holds the row that a draft model adds for each request."""

from typing import Any

from vllm.config import VllmConfig

from ehs_repro.worker.planting import around


@around(VllmConfig, "_set_compile_ranges")
def set_ranges(usual: Any, config: Any) -> None:
    usual(config)
    if config.speculative_config and config.speculative_config.method == "draft_model":
        scheduler = config.scheduler_config
        most_rows = scheduler.max_num_batched_tokens + scheduler.max_num_seqs
        config.compilation_config.compile_ranges_endpoints[-1] = most_rows
