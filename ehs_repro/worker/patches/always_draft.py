"""Fix: make model runner V1 run the drafter even if a request is near the length limit.

This is safe because the proposer clamps each position to the limit.
"""

from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ehs_repro.worker.planting import around


@around(GPUModelRunner, "__init__")
def build(initialise: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    initialise(runner, *args, **kwargs)
    if getattr(runner, "effective_drafter_max_model_len", 0) >= runner.max_model_len:
        runner.effective_drafter_max_model_len += 2 * runner.num_spec_tokens
