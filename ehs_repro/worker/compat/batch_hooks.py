"""Hooks through which the harness sees how the model runner describes each batch.

They are installed on vLLM's classes, so every forked process inherits them.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ...virtual_gpu import around


def when_attention_metadata_is_built(observe: Callable[[Any], object]) -> None:
    """Call `observe` with each new `CommonAttentionMetadata`, the input of attention backends."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    @around(CommonAttentionMetadata, "__init__")
    def build(initialise: Any, metadata: Any, *args: Any, **kwargs: Any) -> None:
        initialise(metadata, *args, **kwargs)
        observe(metadata)


def when_input_batch_is_built(observe: Callable[[Any], object]) -> None:
    """Call `observe` with each new `InputBatch` of model runner V2, real or dummy."""
    from vllm.v1.worker.gpu.input_batch import InputBatch

    @around(InputBatch, "__init__")
    def build(initialise: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        initialise(batch, *args, **kwargs)
        observe(batch)


def when_dummy_batch_is_scheduled(observe: Callable[[list[int]], object]) -> None:
    """Call `observe` with the query lengths of each dummy run of model runner V2."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    @around(GPUModelRunner, "execute_model")
    def execute(run: Any, runner: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            observe([*scheduled.num_scheduled_tokens.values()])
        return run(runner, scheduled, *args, **kwargs)


def when_padding_is_marked(observe: Callable[[Any], object]) -> None:
    """Call `observe` with the `is_padding` mask of each forward pass in which vLLM uses one."""
    from vllm import envs
    from vllm.forward_context import ForwardContext

    @around(ForwardContext, "__init__")
    def build(initialise: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        initialise(context, *args, **kwargs)
        mask = getattr(context, "is_padding", None)
        if mask is not None and getattr(envs, "VLLM_MOE_SKIP_PADDING", True):
            observe(mask)


def when_backend_metadata_is_built(observe: Callable[[Any, dict[str, Any]], object]) -> None:
    """Call `observe(metadata, arguments)` after each `build` of an attention backend."""
    from vllm.v1.worker.utils import AttentionGroup

    def build(run: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = run(*args, **kwargs)
        observe(metadata, inspect.signature(run).bind(*args, **kwargs).arguments)
        return metadata

    @around(AttentionGroup, "create_metadata_builders")
    def create(run: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        run(group, *args, **kwargs)
        for builder in group.metadata_builders:
            around(builder, "build")(build)
