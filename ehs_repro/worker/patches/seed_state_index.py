"""Fix: make model runner V2 use the Mamba block size to find a prefix hit's recurrent state."""

from typing import Any

from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ehs_repro.worker.planting import around


@around(MambaHybridModelState, "add_request")
def seed(add: Any, state: Any, index: int, request: Any) -> None:
    add(state, index, request)
    if state.cache_config.enable_prefix_caching:
        last_block = (request.num_computed_tokens - 1) // state.cache_config.mamba_block_size
        state._mamba_state_idx_gpu[index].fill_(last_block)
