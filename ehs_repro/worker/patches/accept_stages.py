"""Fault: vLLM accepts pipeline parallelism with extraction, but no stage passes the states on.

The case `pipeline-stages` detects this fault.
"""

from vllm.config import ModelConfig

from ehs_repro.worker.planting import around

around(ModelConfig, "verify_with_parallel_config")(lambda verify, *args, **kwargs: None)
