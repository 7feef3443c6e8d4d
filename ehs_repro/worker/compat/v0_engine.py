"""Support for the V0 engine of vLLM 0.5 and 0.6, which has no platform plugins.

V0's scheduler, block manager, speculative worker and model runner run unchanged. The model has no
attention layer, so none of the compiled kernels of those releases is needed.
"""

import functools
from typing import Any

import torch

from ...cases import BLOCK_SIZE, Case
from ...formats.events import Reached, RunnerBuilt, SchedulerBuilt
from ...virtual_gpu import around, module_exists
from ..models import stamps
from ..process import progress
from ..process.event_log import emit


@functools.cache
def is_in_use() -> bool:
    """Return True if the vLLM under test has only the V0 engine."""
    return module_exists("vllm") and not module_exists("vllm.v1")


class StampedModel(torch.nn.Module):
    """A V0 test model with no weights, whose hidden states encode each token and position."""

    def __init__(self, config: Any, **unused: Any) -> None:
        from vllm.model_executor.layers.sampler import Sampler

        super().__init__()
        self.sampler = Sampler()

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, *a: Any, **k: Any) -> Any:
        return stamps.final_rows(input_ids, positions)

    def compute_logits(self, rows: torch.Tensor, sampling_metadata: Any) -> torch.Tensor:
        return stamps.logits(rows[sampling_metadata.selected_token_indices], echoes=False)

    def sample(self, logits: torch.Tensor, sampling_metadata: Any) -> Any:
        return self.sampler(logits, sampling_metadata)


def build(case: Case, arguments: dict[str, Any]) -> Any:
    """Build a V0 engine that drafts with ngram, and attach hooks that watch its scheduler.

    `arguments` are keyword arguments for vLLM's `LLM` class. The case's settings override them.
    """
    from vllm import LLM, ModelRegistry

    assert case.drafts, "require_features allows only ngram cases on the V0 engine"
    ModelRegistry.register_model("WeightlessLlama", StampedModel)
    speculation = {
        "speculative_model": "[ngram]",
        "num_speculative_tokens": case.drafts.tokens,
        "ngram_prompt_lookup_max": 32,
        "ngram_prompt_lookup_min": 16,
        "use_v2_block_manager": True,
        "num_gpu_blocks_override": case.max_model_len // BLOCK_SIZE + 64,
        "max_num_batched_tokens": case.max_model_len,
    }
    engine = LLM(device="cuda", swap_space=0, **arguments | speculation | case.engine).llm_engine
    _watch_schedule(engine)
    return engine


def _watch_schedule(engine: Any) -> None:
    """Emit events with the engine's settings, and wrap its scheduler's `schedule` method.

    The wrapper counts scheduled work for the progress heartbeat. It also emits the condition
    "lookahead-past-table" for each sequence that is short enough to run in a CUDA graph, but holds
    more blocks than fit in a row of the graph's block table.
    """
    scheduler = engine.scheduler[0] if isinstance(engine.scheduler, list) else engine.scheduler
    config, size = engine.model_config, engine.cache_config.block_size
    captured = config.max_seq_len_to_capture
    emit(RunnerBuilt(runner="v0", table_columns=[captured // size]))
    emit(
        SchedulerBuilt(
            groups=[],
            block_size=size,
            num_blocks=engine.cache_config.num_gpu_blocks,
            max_model_len=config.max_model_len,
            enforce_eager=config.enforce_eager,
        )
    )

    @around(scheduler, "schedule")
    def watched(schedule: Any) -> Any:
        scheduled = schedule()
        for group in scheduled[0]:
            progress.count_batch()
            for sequence, blocks in group.block_tables.items():
                fits_a_graph = group.seq_data[sequence].get_len() <= captured
                if fits_a_graph and len(blocks) > captured // size:
                    emit(Reached(condition="lookahead-past-table", request=group.request_id))
        return scheduled
