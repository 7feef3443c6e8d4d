"""Fault: remove the config check that refuses pipeline parallelism with extraction.

No pipeline stage passes its hidden states on to the next. The case `pipeline-stages` detects this
fault.
"""

from vllm.config import ModelConfig

from ehs_repro.worker.planting import around

around(ModelConfig, "verify_with_parallel_config")(lambda verify, *args, **kwargs: None)
