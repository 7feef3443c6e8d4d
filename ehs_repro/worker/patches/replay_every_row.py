"""Fix: with extraction, DeepSeek V4.1 runs its upper layers on every row of a prompt."""

from ehs_repro.worker.planting import model_class, rewrite

_WINDOW = 'getattr(draft_hf_config, "sliding_window", None)'
_EXTRACTS = 'spec_config and spec_config.method == "extract_hidden_states"'

rewrite(
    model_class("DeepseekV41ForCausalLM", "DeepseekV41LLMForCausalLM").model_cls,
    "_decoder_replay_supported",
    {_WINDOW: f"None if {_EXTRACTS} else {_WINDOW}"},
)
