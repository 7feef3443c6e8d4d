"""Fix: DeepSeek V4.1 captures id 0."""

from ehs_repro.worker.planting import model_class, rewrite

_NONE_YET = "dict[int, torch.Tensor] = {}"

rewrite(
    model_class("DeepseekV41ForCausalLM", "DeepseekV41LLMForCausalLM").model_cls,
    "forward",
    {_NONE_YET: "dict = {0: hidden_states.clone()} if 0 in self.aux_hidden_state_layers else {}"},
)
