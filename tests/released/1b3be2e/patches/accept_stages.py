"""Fault: pipeline stages are accepted with extraction, with nothing to carry the states along."""

from vllm.config import ModelConfig

from ehs_repro.worker.planting import around

around(ModelConfig, "verify_with_parallel_config")(lambda verify, *args, **kwargs: None)
