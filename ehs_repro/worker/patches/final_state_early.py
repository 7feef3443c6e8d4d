"""Fault: lower the highest requested layer id by 1, so that the final state, id N, becomes N-1.

Some clients have made this mistake. The cases `layer-ids` and `layer-ids-graph` detect this fault.
"""

from typing import Any

from vllm import LLM

from ehs_repro.worker.planting import around


@around(LLM, "__init__")
def ask_one_early(build: Any, llm: Any, **arguments: Any) -> None:
    config = arguments["speculative_config"]["draft_model_config"]["hf_config"]
    ids = config["eagle_aux_hidden_state_layer_ids"]
    ids[ids.index(max(ids))] -= 1
    build(llm, **arguments)
